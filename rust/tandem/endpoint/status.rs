// SPDX-License-Identifier: GPL-2.0

//! An endpoint's state, and every transition of it.
//!
//! The lock is private to this file. Each method holds it once, so a reader never sees half of a
//! transition: whoever reads a new `state` or `result` also finds its fault, counters and log line.

use super::{
    manual::{Answer, Exchange},
    state::{CheckResult, State},
};
use crate::{
    config::Settings,
    connection::{
        context::Context,
        latency,
        stats::{Counter, Totals},
        view::View,
    },
    fabric::fault::Fault,
};
use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
};
use rdma::Device;
use rdma_support::{sysfs, trace};
use tandem_protocol::wire::info_line::InfoLine;

/// The writes to `run` that the worker has not seen yet.
#[derive(Clone, Copy, Default)]
pub(super) struct Commands {
    pub(super) start: bool,
    pub(super) stop: bool,
}

struct Inner {
    context: Arc<Context>,
    /// Whether the endpoint's workload outlives its connections.
    is_persistent: bool,
    settings: Settings,
    state: State,
    result: CheckResult,
    fault: Option<Fault>,
    commands: Commands,
    /// With `connect=manual`.
    exchange: Option<Exchange>,
    /// The counters of the connections that have ended, and the endpoint's own.
    past: Totals,
    /// The established connections.
    live: KVec<Arc<View>>,
    /// The connection that was established last. It may have ended.
    latest: Option<Arc<View>>,
    /// The connections of a primary's latest check, in order. They may have ended.
    check: KVec<Arc<View>>,
    /// Set while the endpoint is in sysfs.
    device: Option<Arc<sysfs::Device>>,
}

impl Inner {
    fn set_state(&mut self, next: State) {
        let name = &*self.context.log.name;
        if self.state == next {
            return;
        }
        if !self.state.may_become(next) {
            pr_err!(
                "{}: BUG: state {} cannot become {}\n",
                name,
                self.state.word(),
                next.word()
            );
            return;
        }
        self.state = next;
        trace::state(name, next.word());
        self.notify(c"state");
    }

    fn set_result(&mut self, result: CheckResult) {
        self.result = result;
        self.notify(c"result");
    }

    /// Wakes those who poll `file`.
    fn notify(&self, file: &CStr) {
        if let Some(device) = &self.device {
            device.notify(file);
        }
    }

    fn show_fault(&mut self, fault: Fault) {
        if self.fault.as_ref() != Some(&fault) {
            self.context.log.fault("", &fault);
        }
        self.fault = Some(fault);
    }

    fn count_fault(&mut self, prefix: &str, fault: Fault) {
        self.past.count(Counter::Errors);
        self.context.log.fault(prefix, &fault);
        self.fault = Some(fault);
    }

    fn add_connection(&mut self, view: &Arc<View>) -> Result {
        self.live.push(view.clone(), GFP_KERNEL)?;
        (self.latest, self.fault) = (Some(view.clone()), None);
        Ok(())
    }

    fn close(&mut self, result: CheckResult) {
        self.exchange = None;
        self.set_state(State::Closed);
        self.set_result(result);
    }

    fn totals(&self) -> Totals {
        let mut totals = self.past;
        for view in &self.live {
            totals += view.meter.read();
        }
        // A check's connections start together, so it takes as long as the slowest.
        let times = self
            .check
            .iter()
            .map(|view| view.meter.read().get(Counter::ElapsedNs));
        if let Some(longest) = times.max() {
            totals.set(Counter::ElapsedNs, longest);
        }
        totals
    }

    fn is_running(&self) -> bool {
        self.result == CheckResult::Running
            || (self.is_persistent && (self.state != State::Closed || self.commands.start))
    }
}

#[pin_data]
pub(crate) struct Status {
    #[pin]
    inner: Mutex<Inner>,
}

impl Status {
    pub(super) fn new(
        context: Arc<Context>,
        settings: &Settings,
        is_persistent: bool,
    ) -> impl PinInit<Self, Error> + '_ {
        pin_init::pin_init_scope(move || {
            // Room for a primary's connections, so that `connected` cannot fail.
            let live = KVec::with_capacity(settings.connections, GFP_KERNEL)?;
            let check = KVec::with_capacity(settings.connections, GFP_KERNEL)?;
            // Initialised in place, since it is too large for the stack.
            let inner = init!(Inner {
                context,
                is_persistent,
                settings: settings.clone(),
                state: State::Closed,
                result: CheckResult::None,
                fault: None,
                commands: Commands::default(),
                exchange: None,
                past: Totals::default(),
                live,
                latest: None,
                check,
                device: None,
            });
            Ok(try_pin_init!(Self { inner <- new_mutex!(inner) }))
        })
    }

    /// Sets the device whose files are notified of changes.
    pub(super) fn set_device(&self, device: Option<Arc<sysfs::Device>>) {
        let old = core::mem::replace(&mut self.inner.lock().device, device);
        // Dropped outside the lock: removing the files waits for their readers, who take the lock.
        drop(old);
    }
}

/// What the operator asks for.
impl Status {
    /// Clears a primary's last result and wakes its worker, which starts the check or the channel.
    /// Fails with `EBUSY` if that is already running.
    pub(crate) fn request_start(&self) -> Result {
        let mut inner = self.inner.lock();
        if inner.is_running() {
            return Err(EBUSY);
        }
        (inner.commands.start, inner.commands.stop, inner.fault) = (true, false, None);
        if inner.is_persistent {
            inner.set_result(CheckResult::None);
        } else {
            inner.past = Totals::default();
            inner.check.clear();
            inner.set_result(CheckResult::Running);
        }
        inner.context.waker.wake();
        Ok(())
    }

    /// Asks the worker to stop at its next run.
    pub(crate) fn request_stop(&self) {
        self.inner.lock().commands.stop = true;
    }

    pub(super) fn take_commands(&self) -> Commands {
        core::mem::take(&mut self.inner.lock().commands)
    }

    /// Applies `edit` to a copy of the settings, and keeps the copy if that succeeds. Fails with
    /// `EBUSY` on a running primary.
    pub(crate) fn change_settings(&self, edit: impl FnOnce(&mut Settings) -> Result) -> Result {
        let mut inner = self.inner.lock();
        let mut settings = inner.settings.clone();
        edit(&mut settings)?;
        if !settings.is_secondary() && inner.is_running() {
            return Err(EBUSY);
        }
        inner.settings = settings;
        Ok(())
    }
}

/// Transitions of `state`. Only the worker makes them.
impl Status {
    /// No port is usable, because of `fault`.
    pub(super) fn waiting(&self, fault: Fault) {
        let mut inner = self.inner.lock();
        inner.show_fault(fault);
        inner.set_state(State::Waiting);
    }

    /// A secondary takes requests on all of its ports. `has_recovered` says that it did not before,
    /// and clears the fault.
    pub(super) fn listening(&self, has_recovered: bool) {
        let mut inner = self.inner.lock();
        if has_recovered {
            inner.fault = None;
        }
        inner.set_state(State::Listening);
    }

    /// A secondary takes requests on some of its ports, and `fault` says why not on all.
    pub(super) fn listening_in_part(&self, fault: Fault) {
        let mut inner = self.inner.lock();
        inner.show_fault(fault);
        inner.set_state(State::Listening);
    }

    /// A primary starts an attempt.
    pub(super) fn connecting(&self) {
        self.inner.lock().set_state(State::Connecting);
    }

    /// A primary's connection is established. Unless it `is_alone`, [`Self::all_connected`] follows.
    pub(super) fn connected(&self, view: &Arc<View>, is_reconnect: bool, is_alone: bool) -> Result {
        let mut inner = self.inner.lock();
        inner.add_connection(view)?;
        if is_reconnect {
            inner.past.count(Counter::Reconnects);
        }
        if !inner.is_persistent {
            inner.check.push(view.clone(), GFP_KERNEL)?;
        }
        if is_alone {
            inner.set_state(State::Connected);
        }
        Ok(())
    }

    /// All connections of a primary's check are established.
    pub(super) fn all_connected(&self) {
        self.inner.lock().set_state(State::Connected);
    }

    /// A primary has lost its connection to `fault`, and will make another.
    pub(super) fn reconnecting(&self, fault: Fault) {
        let mut inner = self.inner.lock();
        inner.count_fault("", fault);
        inner.set_state(State::Connecting);
    }

    /// A primary's check has passed. `log` gets the final counters and the connections, under the lock.
    pub(super) fn passed(&self, log: impl FnOnce(&Totals, &[Arc<View>])) {
        let mut inner = self.inner.lock();
        inner.fault = None;
        log(&inner.totals(), &inner.check);
        inner.close(CheckResult::Pass);
    }

    /// A primary's check has failed, or it has given up its channel.
    pub(super) fn failed(&self, fault: Fault) {
        let mut inner = self.inner.lock();
        inner.count_fault("fail: ", fault);
        inner.close(CheckResult::Fail);
    }
}

/// Faults and connections that leave `state` as it is.
impl Status {
    /// Shows a fault that may recur at each retry, and logs it unless it is already shown.
    pub(super) fn show_fault(&self, fault: Fault) {
        self.inner.lock().show_fault(fault);
    }

    /// Shows a fault that another endpoint has logged.
    pub(crate) fn adopt_fault(&self, fault: Fault) {
        self.inner.lock().fault = Some(fault);
    }

    /// Shows and logs `fault`, unless any fault is already shown.
    pub(super) fn show_first_fault(&self, fault: Fault) {
        let mut inner = self.inner.lock();
        if inner.fault.is_none() {
            inner.show_fault(fault);
        }
    }

    /// Shows, counts and logs a fault that ended or prevented a connection.
    pub(super) fn count_fault(&self, fault: Fault) {
        self.inner.lock().count_fault("", fault);
    }

    pub(super) fn count_reconnect(&self) {
        self.inner.lock().past.count(Counter::Reconnects);
    }

    /// A secondary's connection is established, so its counters now add to the endpoint's.
    pub(super) fn add_connection(&self, view: &Arc<View>) -> Result {
        self.inner.lock().add_connection(view)
    }

    /// Keeps the counters of a connection that has ended, if it was established.
    pub(super) fn remove_connection(&self, view: &Arc<View>) {
        let mut inner = self.inner.lock();
        if let Some(index) = inner.live.iter().position(|live| Arc::ptr_eq(live, view)) {
            inner.past += view.meter.read();
            drop(inner.live.remove(index));
        }
    }
}

/// The exchange of `local_info` and `remote_info`, with `connect=manual`.
impl Status {
    pub(super) fn set_exchange(&self, exchange: Option<Exchange>) {
        self.inner.lock().exchange = exchange;
    }

    /// The exchange, if it still waits for `remote_info`.
    pub(super) fn unanswered_exchange(&self) -> Option<Exchange> {
        self.inner
            .lock()
            .exchange
            .clone()
            .filter(|it| it.theirs.is_none())
    }

    /// Records `answer` to the line `ours`. Fails with `EBUSY` if that line has been replaced or
    /// answered.
    pub(super) fn answer_exchange(&self, ours: &InfoLine, answer: Answer) -> Result {
        let mut inner = self.inner.lock();
        let is_open = |it: &&mut Exchange| it.ours == *ours && it.theirs.is_none();
        let exchange = inner.exchange.as_mut().filter(is_open).ok_or(EBUSY)?;
        (exchange.theirs, exchange.path) = (Some(answer.theirs), Some(answer.path));
        inner.fault = None;
        Ok(())
    }

    /// Returns what was written to `remote_info`, only once.
    pub(super) fn take_answer(&self) -> Option<Answer> {
        let mut inner = self.inner.lock();
        let exchange = inner.exchange.as_mut()?;
        let (theirs, path) = exchange.theirs.zip(exchange.path.take())?;
        Some(Answer { theirs, path })
    }
}

/// Snapshots.
impl Status {
    pub(crate) fn state(&self) -> State {
        self.inner.lock().state
    }

    pub(crate) fn result(&self) -> CheckResult {
        self.inner.lock().result
    }

    pub(crate) fn fault(&self) -> Option<Fault> {
        self.inner.lock().fault.clone()
    }

    pub(crate) fn settings(&self) -> Settings {
        self.inner.lock().settings.clone()
    }

    /// Whether a check is under way, or the endpoint has a channel that it has not given up.
    pub(crate) fn is_running(&self) -> bool {
        self.inner.lock().is_running()
    }

    /// The sum of the counters of all connections, past and present.
    pub(crate) fn totals(&self) -> Totals {
        self.inner.lock().totals()
    }

    /// The connection that was established last. It may have ended.
    pub(crate) fn latest_connection(&self) -> Option<Arc<View>> {
        self.inner.lock().latest.clone()
    }

    /// A percentile of the round trips on all connections of a primary's latest check, in ns.
    pub(crate) fn round_trip(&self, percent: u64) -> u64 {
        let inner = self.inner.lock();
        let histograms = inner.check.iter().filter_map(|view| view.meter.latency());
        latency::percentile(histograms, percent)
    }

    /// The lowest depth in effect among the connections of a primary's latest check or its channel.
    pub(crate) fn depth(&self) -> u64 {
        let inner = self.inner.lock();
        let channel = inner.latest.iter().filter(|_| inner.is_persistent);
        let views = Iterator::chain(inner.check.iter(), channel);
        views.map(|view| view.meter.depth()).min().unwrap_or(0)
    }

    /// The completion vector of the newest connection that a primary's check has on `device`.
    pub(super) fn last_vector(&self, device: &Device) -> Option<u32> {
        let inner = self.inner.lock();
        let mut views = inner.check.iter();
        let newest = views.rfind(|view| view.path.port().device() == device)?;
        Some(newest.vector)
    }

    pub(crate) fn local_info(&self) -> Option<InfoLine> {
        Some(self.inner.lock().exchange.as_ref()?.ours)
    }

    pub(crate) fn remote_info(&self) -> Option<InfoLine> {
        self.inner.lock().exchange.as_ref()?.theirs
    }
}
