// SPDX-License-Identifier: GPL-2.0

//! What a connection uses of its endpoint: the name, the log and the worker.

use super::{
    log::{Limits, Log},
    ready::ReadySet,
};
use kernel::{
    prelude::*,
    str::CString,
    sync::{
        atomic::{Acquire, Atomic, Full, Relaxed},
        Arc,
    },
};
use rdma_support::worker::Waker;
use tandem_protocol::wire::hello::Name;

#[pin_data]
pub(crate) struct Context {
    pub(crate) name: Name,
    pub(crate) log: Log,
    pub(crate) waker: Waker,
    pub(crate) ready: ReadySet,
    queue_pairs: Atomic<usize>,
}

impl Context {
    pub(crate) fn new(name: Name, waker: Waker, limits: Arc<Limits>) -> Result<Arc<Self>> {
        let text = CString::try_from_fmt(fmt!("{}", name.as_str()))?;
        let context = pin_init!(Self {
            name,
            log: Log { name: text, limits },
            waker,
            ready: ReadySet::new(),
            queue_pairs: Atomic::new(0),
        });
        Arc::pin_init(context, GFP_KERNEL)
    }

    /// How many queue pairs the endpoint has, including dropped ones that are not yet destroyed.
    pub(crate) fn queue_pairs(&self) -> usize {
        self.queue_pairs.load(Acquire)
    }
}

/// Tells the endpoint's worker that one connection has work.
#[derive(Clone)]
pub(crate) struct Notifier {
    context: Arc<Context>,
    slot: usize,
}

impl Notifier {
    pub(crate) fn new(context: &Arc<Context>, slot: usize) -> Self {
        let context = context.clone();
        Self { context, slot }
    }

    pub(crate) fn context(&self) -> &Context {
        &self.context
    }

    pub(crate) fn slot(&self) -> usize {
        self.slot
    }

    /// It works in any context.
    #[inline(never)]
    pub(crate) fn notify(&self) {
        self.context.ready.insert(self.slot);
        self.context.waker.wake();
    }
}

/// Counts one queue pair in [`Context::queue_pairs`]. Dropping it wakes the worker, which may be
/// waiting for the count to fall.
pub(super) struct CountedQp(pub(super) Notifier);

impl CountedQp {
    pub(super) fn new(notifier: Notifier) -> Self {
        notifier.context.queue_pairs.add(1, Relaxed);
        Self(notifier)
    }
}

impl Drop for CountedQp {
    fn drop(&mut self) {
        let context = &self.0.context;
        context.queue_pairs.fetch_sub(1, Full);
        context.waker.wake();
    }
}
