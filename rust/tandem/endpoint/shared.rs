// SPDX-License-Identifier: GPL-2.0

//! What an endpoint's worker and its sysfs files share, and the choice of a workload by `mode`.

use super::status::Status;
use crate::{
    channel::SharedChannel,
    check,
    config::Settings,
    connection::{
        authentication::Secret,
        context::{Context, Notifier},
        log::{Limits, Log},
        prepare::{Prepared, QpSetup, Siblings, Trace},
        workload::{Persistent, Reset, Workload},
    },
    fabric::fault::Fault,
};
use kernel::{prelude::*, sync::Arc};
use rdma::Port;
use rdma_support::{compat::errno::EOPNOTSUPP, worker::Waker};
use tandem_protocol::wire::hello::{Hello, Mode, Name};

/// The workload of an [`Internal`](super::Internal) endpoint.
pub(crate) type BoxedWorkload = KBox<dyn Workload + Send + Sync>;

/// What several endpoints can have in common: the secret, and the limits of their logs.
#[derive(Clone)]
pub(crate) struct Common {
    secret: Option<Secret>,
    limits: Arc<Limits>,
}

impl Common {
    /// Takes the secret from the caller's keyrings.
    pub(crate) fn new(name: &CStr, settings: &Settings) -> Result<Self> {
        Ok(Self {
            secret: Secret::request(name, settings)?,
            limits: Limits::new()?,
        })
    }

    /// A log within the common limits.
    pub(crate) fn log(&self, name: &CStr) -> Result<Log> {
        let (name, limits) = (name.try_into()?, self.limits.clone());
        Ok(Log { name, limits })
    }
}

#[pin_data]
pub(crate) struct Shared {
    pub(super) context: Arc<Context>,
    /// With `mode=channel`.
    channel: Option<Arc<SharedChannel>>,
    /// With the mode of the sockets. The endpoint then has no other workload.
    sockets: Option<BoxedWorkload>,
    /// With a `key`.
    secret: Option<Secret>,
    #[pin]
    pub(crate) status: Status,
}

impl Shared {
    #[inline(never)]
    pub(super) fn new(
        name: Name,
        settings: &Settings,
        waker: Waker,
        Common { secret, limits }: Common,
        sockets: Option<BoxedWorkload>,
    ) -> Result<Arc<Self>> {
        let context = Context::new(name, waker, limits)?;
        let channel = (settings.mode == Mode::Channel)
            .then(|| SharedChannel::new(context.clone(), settings.peer_timeout()))
            .transpose()?;
        let shared = try_pin_init!(Self {
            status <- Status::new(context.clone(), settings, channel.is_some() || sockets.is_some()),
            context,
            channel,
            sockets,
            secret,
        });
        Arc::pin_init(shared, GFP_KERNEL)
    }

    pub(crate) fn name(&self) -> &CStr {
        &self.context.log.name
    }

    pub(super) fn log(&self) -> &Log {
        &self.context.log
    }

    /// Runs the worker, and waits until that run is over.
    pub(crate) fn run_worker(&self) {
        self.context.waker.wake_and_wait();
    }

    /// For the channel's device and sysfs files. The worker uses [`Self::workload`] instead.
    pub(crate) fn channel(&self) -> Option<&Arc<SharedChannel>> {
        self.channel.as_ref()
    }

    /// The implementation of `mode`. A user's endpoint has the checks, and may have a channel.
    pub(super) fn workload(&self, mode: Mode) -> Option<&dyn Workload> {
        match (mode, self.sockets.as_deref()) {
            (Mode::Sockets, sockets) => Some(sockets?),
            (_, Some(_)) => None,
            (Mode::Channel, None) => Some(self.channel.as_ref()?),
            (check, None) => Some(check::for_mode(check)?),
        }
    }

    /// The endpoint's workload that outlives connections, if it has one.
    pub(super) fn persistent(&self) -> Option<&dyn Persistent> {
        let workload = self.workload(Mode::Channel);
        workload.or(self.workload(Mode::Sockets))?.as_persistent()
    }

    /// Resets the persistent workload, if there is one, and reports that as a fault.
    pub(super) fn reset_persistent(&self, why: Reset) {
        if let Some(fault) = self.persistent().and_then(|it| it.reset(why)) {
            self.status.count_fault(fault);
        }
    }

    /// Every candidate of a primary has failed, and `fault` got furthest.
    pub(super) fn round_failed(&self, fault: Fault) {
        self.status.show_fault(fault.clone());
        if let Some(fault) = self.persistent().and_then(|it| it.round_failed(&fault)) {
            self.status.count_fault(fault);
        }
    }

    /// Whether it has a queue pair, even one that is only waiting to be destroyed.
    pub(crate) fn has_queue_pair(&self) -> bool {
        self.context.queue_pairs() != 0
    }

    pub(super) fn notifier(&self, slot: usize) -> Notifier {
        Notifier::new(&self.context, slot)
    }

    /// Makes the queue pair for the connection in `slot`. A secondary passes the primary's hello as
    /// `request`, if it has received a REQ.
    #[inline(never)]
    pub(super) fn prepare(
        &self,
        settings: &Settings,
        port: &Port,
        request: Option<&Hello>,
        slot: usize,
        siblings: Siblings,
        trace: Trace<'_>,
    ) -> Result<Prepared, Fault> {
        let notifier = self.notifier(slot);
        let mut setup = QpSetup::new(settings, port, request, siblings, notifier, trace)?;
        setup.secret = self.secret.clone();
        self.workload(setup.hello.mode)
            .ok_or(EOPNOTSUPP)?
            .create_qp(setup)
    }
}
