// SPDX-License-Identifier: GPL-2.0

//! What an endpoint's worker and its sysfs files share.

use crate::{
    channel::Generations,
    config::Settings,
    connection::{
        session::Session,
        stats::{Counter, Latency, Meter, Totals},
    },
    endpoint::{log::Log, manual::Exchange},
    fabric::fault::{Code, Fault},
};
use kernel::{
    new_mutex,
    prelude::*,
    str::CString,
    sync::{
        atomic::{Acquire, Atomic, Full, Relaxed},
        Arc, Mutex,
    },
};
use rdma::{
    qp::{Attributes, QueuePair},
    PKey, Path, Text,
};
use rdma_support::{sysfs, trace, worker::Waker};
use tandem_protocol::wire::hello::Name;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum State {
    Waiting,
    Listening,
    Connecting,
    Connected,
    Closed,
}

impl State {
    pub(crate) fn word(self) -> &'static CStr {
        match self {
            Self::Waiting => c"waiting",
            Self::Listening => c"listening",
            Self::Connecting => c"connecting",
            Self::Connected => c"connected",
            Self::Closed => c"closed",
        }
    }
}

/// The `result` file.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum CheckResult {
    None,
    Running,
    Pass,
    Fail,
}

impl CheckResult {
    pub(crate) fn word(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Running => "running",
            Self::Pass => "pass",
            Self::Fail => "fail",
        }
    }
}

struct Adapter {
    qp: Option<Arc<QueuePair<Session>>>,
    /// What it last reported, for when the queue pair is gone.
    attributes: Option<Attributes>,
    /// The path that it last migrated to.
    moved: Option<Path>,
}

/// What sysfs shows of one connection. It can outlive that.
#[pin_data]
pub(crate) struct View {
    /// The path that it connected on.
    pub(crate) path: Path,
    /// Our port's own, whichever membership the path was asked for with.
    pub(crate) pkey: PKey,
    pub(crate) meter: Arc<Meter>,
    #[pin]
    adapter: Mutex<Adapter>,
}

impl View {
    pub(crate) fn new(path: Path, meter: Arc<Meter>) -> Result<Arc<Self>> {
        let pkey = path.port().membership(path.pkey()).unwrap_or(path.pkey());
        let adapter = Adapter {
            qp: None,
            attributes: None,
            moved: None,
        };
        Arc::pin_init(
            pin_init!(Self { path, pkey, meter, adapter <- new_mutex!(adapter) }),
            GFP_KERNEL,
        )
    }

    pub(crate) fn set_queue_pair(&self, qp: Option<Arc<QueuePair<Session>>>) {
        self.adapter.lock().qp = qp;
    }

    pub(crate) fn migrated(&self, path: Path, count: u64) {
        self.adapter.lock().moved = Some(path);
        self.meter.set_migrations(count);
    }

    pub(crate) fn current_path(&self) -> Path {
        self.adapter
            .lock()
            .moved
            .as_ref()
            .unwrap_or(&self.path)
            .clone()
    }

    /// The VLAN or partition that it is on.
    pub(crate) fn network(&self) -> Text<32> {
        match self.path.source().netdev {
            Some(netdev) => Text::new(format_args!("over {netdev}")),
            None => Text::new(format_args!("with P_Key {}", self.pkey)),
        }
    }

    pub(crate) fn remember(&self, attributes: Option<Attributes>) {
        let mut adapter = self.adapter.lock();
        adapter.attributes = attributes.or(adapter.attributes);
    }

    pub(crate) fn attributes(&self) -> Option<Attributes> {
        let adapter = self.adapter.lock();
        adapter
            .qp
            .as_ref()
            .and_then(|qp| qp.attributes().ok())
            .or(adapter.attributes)
    }
}

/// What was written to `run`, and has not yet reached the worker.
#[derive(Clone, Copy, Default)]
pub(crate) struct Commands {
    pub(crate) start: bool,
    pub(crate) stop: bool,
}

pub(crate) struct Status {
    pub(crate) settings: Settings,
    pub(crate) state: State,
    pub(crate) outcome: CheckResult,
    pub(crate) fault: Option<Fault>,
    pub(crate) commands: Commands,
    /// With `connect=manual`.
    pub(crate) exchange: Option<Exchange>,
    /// Of the connections that have ended, and of the endpoint itself.
    past: Totals,
    live: KVec<Arc<View>>,
    pub(crate) latest: Option<Arc<View>>,
    pub(crate) latency: Option<Arc<Latency>>,
    /// Set while the endpoint is in sysfs.
    pub(crate) device: Option<Arc<sysfs::Device>>,
}

impl Status {
    pub(crate) fn totals(&self) -> Totals {
        let mut totals = self.past;
        self.live
            .iter()
            .for_each(|view| totals += view.meter.read());
        totals
    }

    pub(crate) fn count(&mut self, counter: Counter) {
        self.past.count(counter);
    }

    pub(crate) fn restart_statistics(&mut self, latency: Arc<Latency>) {
        (self.past, self.latency) = (Totals::default(), Some(latency));
    }

    pub(crate) fn set_outcome(&mut self, outcome: CheckResult) {
        self.outcome = outcome;
        self.notify(c"result");
    }

    fn notify(&self, file: &CStr) {
        if let Some(device) = &self.device {
            device.notify(file);
        }
    }
}

/// Counts one queue pair of an endpoint. Dropping it wakes the worker, which may be waiting for that.
pub(crate) struct QpTicket {
    count: Arc<Atomic<usize>>,
    pub(crate) waker: Waker,
}

impl Drop for QpTicket {
    fn drop(&mut self) {
        self.count.fetch_sub(1, Full);
        self.waker.wake();
    }
}

#[pin_data]
pub(crate) struct Shared {
    pub(crate) name: Name,
    #[pin]
    pub(crate) log: Log,
    pub(crate) waker: Waker,
    queue_pairs: Arc<Atomic<usize>>,
    /// With `mode=channel`.
    pub(crate) generations: Option<Arc<Generations>>,
    #[pin]
    pub(crate) status: Mutex<Status>,
}

impl Shared {
    #[inline(never)]
    pub(crate) fn new(
        name: Name,
        text: CString,
        settings: &Settings,
        waker: Waker,
        generations: Option<Arc<Generations>>,
    ) -> Result<Arc<Self>> {
        // In place, since it is large.
        let status = init!(Status {
            settings: settings.clone(),
            state: State::Closed,
            outcome: CheckResult::None,
            fault: None,
            commands: Commands::default(),
            exchange: None,
            past: Totals::default(),
            live: KVec::new(),
            latest: None,
            latency: None,
            device: None,
        });
        let queue_pairs = Arc::new(Atomic::new(0), GFP_KERNEL)?;
        let shared = pin_init!(Self {
            name,
            log <- Log::new(text),
            waker,
            queue_pairs,
            generations,
            status <- new_mutex!(status),
        });
        Arc::pin_init(shared, GFP_KERNEL)
    }

    pub(crate) fn qp_ticket(&self) -> QpTicket {
        self.queue_pairs.add(1, Relaxed);
        QpTicket {
            count: self.queue_pairs.clone(),
            waker: self.waker.clone(),
        }
    }

    /// How many queue pairs it has, with those that it has dropped and the library has yet to destroy.
    pub(crate) fn queue_pairs(&self) -> usize {
        self.queue_pairs.load(Acquire)
    }

    pub(crate) fn set_state(&self, state: State) {
        let mut status = self.status.lock();
        if core::mem::replace(&mut status.state, state) != state {
            trace::state(&self.log.name, state.word());
            status.notify(c"state");
        }
    }

    /// Shows a fault that may persist, and logs it unless it is the one already shown.
    pub(crate) fn set_fault(&self, fault: Fault) {
        if self.status.lock().fault.replace(fault.clone()).as_ref() != Some(&fault) {
            self.log.fault("", &fault);
        }
    }

    /// Shows, counts and logs a fault that ended or prevented a connection.
    pub(crate) fn count_fault(&self, fault: Fault) {
        let mut status = self.status.lock();
        status.count(Counter::Errors);
        self.log.fault("", &fault);
        status.fault = Some(fault);
    }

    /// A connection is established: its counters now add to the endpoint's.
    pub(crate) fn connected(&self, view: &Arc<View>) -> Result {
        let mut status = self.status.lock();
        status.live.push(view.clone(), GFP_KERNEL)?;
        (status.latest, status.fault) = (Some(view.clone()), None);
        Ok(())
    }

    /// Keeps the counters of a connection that has ended.
    pub(crate) fn disconnected(&self, view: &Arc<View>) {
        let mut status = self.status.lock();
        if let Some(index) = status.live.iter().position(|live| Arc::ptr_eq(live, view)) {
            status.past += view.meter.read();
            drop(status.live.remove(index));
        }
    }

    /// Counts every connection of a channel after its first as a reconnect, and says whether this is one.
    pub(crate) fn channel_connected(&self) -> bool {
        let is_reconnect = self
            .generations
            .as_ref()
            .is_some_and(|generations| generations.note_connection());
        if is_reconnect {
            self.status.lock().count(Counter::Reconnects);
        }
        is_reconnect
    }

    /// Ends the channel, and starts a fresh one.
    pub(crate) fn reset_channel(&self, why: &str) {
        if let Some(lost) = self
            .generations
            .as_ref()
            .map(|generations| generations.reset())
        {
            self.count_fault(Code::ChannelReset.because(format_args!(
                "{why}; {lost} messages were never acknowledged"
            )));
        }
    }

    /// Whether a check is under way, or the channel has not been given up.
    pub(crate) fn is_running(&self, status: &Status) -> bool {
        status.outcome == CheckResult::Running
            || (self.generations.is_some()
                && (status.state != State::Closed || status.commands.start))
    }

    /// Readies a primary for a new check, or for its channel. The worker then starts it.
    pub(crate) fn order_start(&self) -> Result {
        let latency = Latency::new()?;
        let mut status = self.status.lock();
        if self.is_running(&status) {
            return Err(EBUSY);
        }
        (status.commands, status.fault) = (
            Commands {
                start: true,
                stop: false,
            },
            None,
        );
        if self.generations.is_none() {
            status.restart_statistics(latency);
        }
        status.set_outcome(if self.generations.is_some() {
            CheckResult::None
        } else {
            CheckResult::Running
        });
        self.waker.wake();
        Ok(())
    }
}
