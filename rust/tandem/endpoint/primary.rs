// SPDX-License-Identifier: GPL-2.0

//! The state machine of an endpoint that connects.
//!
//! Steps with large locals are `#[inline(never)]`, so that they share the stack in turn.

use crate::{
    config::{Route, Settings},
    connection::{
        alternate,
        prepare::{self, Purpose},
        session::Ending,
        stats::{Counter, Latency, Time},
        supervisor::{Event, Supervisor, Transport},
    },
    endpoint::{
        manual::Offer,
        status::{CheckResult, Shared, State},
    },
    fabric::{
        candidate::{self, Candidate, Reach, Round},
        fault::{Code, Fault},
        Watch,
    },
};
use core::fmt::Display;
use kernel::{prelude::*, sync::Arc, time::Delta};
use rdma::{
    cm::{Connection, ServiceId},
    Cause, Mtu, Path, PathQuery, RejectReason, Text,
};
use rdma_support::{random, worker::Job};
use tandem_protocol::wire::{
    hello::{Hello, Mode},
    refusal::Reason,
};

const FIRST_PAUSE_MS: u64 = 50;
const LONGEST_PAUSE_MS: u64 = 2000;

enum Step {
    /// No check is running, or the channel was given up.
    Idle,
    /// Between attempts, since then and for that long.
    Pause(Time, Delta),
    Resolve(PathQuery),
    /// For this path.
    ResolveAlternate(PathQuery, Path),
    /// With `connect=manual`, until `remote_info` is written.
    Offer(Offer),
    Talk(Supervisor),
}

/// The attempts since the last connection that made progress.
struct Attempts {
    since: Time,
    failures: u32,
    /// A step is logged only by the first attempt that gets so far.
    steps_taken: u32,
    steps_logged: u32,
}

/// What the peer has objected to. It holds until the candidate's turn is over.
#[derive(Clone, Copy, Default)]
struct Objections {
    mtu: Option<Mtu>,
    alternate: Option<RejectReason>,
}

impl Attempts {
    fn new() -> Self {
        Self {
            since: Time::now(),
            failures: 0,
            steps_taken: 0,
            steps_logged: 0,
        }
    }

    fn trace(&mut self, shared: &Shared, line: &dyn Display) {
        self.steps_taken += 1;
        if self.steps_taken > self.steps_logged {
            self.steps_logged = self.steps_taken;
            shared.log.step(line);
        }
    }

    /// Doubles with each round. Half of it is random, so that many primaries spread out.
    fn next_pause(&mut self) -> Delta {
        let ms = (FIRST_PAUSE_MS << self.failures.min(8)).min(LONGEST_PAUSE_MS);
        self.failures = self.failures.wrapping_add(1);
        Delta::from_millis((ms / 2 + ms * (random::next_u64() % 512) / 1024) as i64)
    }
}

pub(crate) struct Primary {
    shared: Arc<Shared>,
    watch: Watch,
    /// As they were when the check began.
    settings: Settings,
    step: Step,
    attempts: Attempts,
    round: Round,
    /// The one whose turn it is, or that is connected.
    candidate: Option<Candidate>,
    objections: Objections,
}

impl Job for Primary {
    fn run(&mut self) -> Option<Delta> {
        let commands = core::mem::take(&mut self.shared.status.lock().commands);
        if commands.start {
            self.settings = self.shared.status.lock().settings.clone();
            self.attempts = Attempts::new();
            self.step = again_now();
            (self.round, self.candidate, self.objections) = Default::default();
        }
        if commands.stop {
            self.step = self.stop();
        }
        let step = core::mem::replace(&mut self.step, Step::Idle);
        self.step = self.advance(step);

        let wait = match &self.step {
            Step::Idle => return None,
            Step::Pause(..) if self.awaits_teardown() => None,
            Step::Pause(since, length) => Some(*length - since.elapsed()),
            Step::Talk(peer) if peer.is_established() => return Some(peer.tick()),
            Step::Talk(peer) => Some(peer.tick()),
            Step::Resolve(..) | Step::ResolveAlternate(..) | Step::Offer(_) => None,
        };
        Iterator::chain(wait.into_iter(), self.patience()).min()
    }
}

fn again_now() -> Step {
    Step::Pause(Time::now(), Delta::ZERO)
}

impl Primary {
    pub(crate) fn new(shared: Arc<Shared>, watch: Watch) -> Self {
        let settings = shared.status.lock().settings.clone();
        Self {
            shared,
            watch,
            settings,
            step: Step::Idle,
            attempts: Attempts::new(),
            round: Round::default(),
            candidate: None,
            objections: Objections::default(),
        }
    }

    /// How much longer to try to connect.
    fn patience(&self) -> Option<Delta> {
        self.settings
            .connect_timeout()
            .map(|limit| limit - self.attempts.since.elapsed())
    }

    /// Whether the last attempt's queue pair has yet to be destroyed. Attempts could otherwise outrun that.
    fn awaits_teardown(&self) -> bool {
        !self.settings.is_manual && self.shared.queue_pairs() != 0
    }

    /// The only place where one step leads to another.
    fn advance(&mut self, step: Step) -> Step {
        let fabric_changed = self.watch.has_news();
        let step = match step {
            Step::Idle => Step::Idle,
            Step::Pause(since, length) if since.elapsed() < length && !fabric_changed => step,
            Step::Pause(..) if self.settings.is_manual => {
                self.offer().unwrap_or_else(|fault| self.retry(fault))
            }
            Step::Pause(..) if self.awaits_teardown() => again_now(),
            Step::Pause(..) => self.resolve().unwrap_or_else(|fault| self.retry(fault)),
            Step::Resolve(mut query) => match (query.poll(), self.candidate.clone()) {
                (Some(path), Some(Candidate { port, .. })) => {
                    let talk = path
                        .map_err(Fault::from)
                        .and_then(|path| self.add_alternate(path));
                    talk.unwrap_or_else(|fault| self.retry(fault.at(port)))
                }
                _ => Step::Resolve(query),
            },
            Step::ResolveAlternate(mut query, path) => match query.poll() {
                None => Step::ResolveAlternate(query, path),
                Some(found) => {
                    let both = found.and_then(|found| path.with_alternate(&found));
                    let talk = self.request(both.as_ref().unwrap_or(&path));
                    talk.unwrap_or_else(|fault| self.retry(fault.at(path.port())))
                }
            },
            Step::Offer(offer) if !offer.is_alive() => again_now(),
            Step::Offer(offer) => match offer.answer(&self.shared) {
                None => Step::Offer(offer),
                Some(answer) => match offer.connect(&self.shared, answer) {
                    Ok(peer) => self.talk(peer),
                    Err(fault) => self.finish(Err(fault)),
                },
            },
            Step::Talk(peer) => self.talk(peer),
        };
        let is_connecting = match &step {
            Step::Idle => false,
            Step::Talk(peer) => !peer.is_established(),
            _ => true,
        };
        if is_connecting && self.patience().is_some_and(|left| left <= Delta::ZERO) {
            return self.give_up(step);
        }
        step
    }

    /// Sets `state` by whether there is a port to use.
    fn proceed<T>(&self, chosen: Result<T, Fault>) -> Result<T, Fault> {
        // The fault first: whoever sees the state can then read why.
        let chosen = chosen.inspect_err(|fault| {
            self.shared.set_fault(fault.clone());
            self.shared.set_state(State::Waiting);
        })?;
        self.shared.set_state(State::Connecting);
        Ok(chosen)
    }

    #[inline(never)]
    fn offer(&mut self) -> Result<Step, Fault> {
        self.shared.status.lock().exchange = None;
        let (ports, purpose) = (
            self.watch.fabric.ports(self.settings.device),
            self.purpose()?,
        );
        let offer =
            ports.and_then(|ports| Offer::new(&self.shared, &self.settings, ports, purpose));
        self.proceed(offer).map(Step::Offer)
    }

    /// The candidate whose turn it is.
    fn choose(&mut self) -> Result<Candidate, Fault> {
        let all = candidate::all(&self.watch.fabric, &self.settings)
            .inspect_err(|_| self.round.restart())?;
        if self.round.next(&all).is_none() {
            self.round.restart();
        }
        Ok(self.round.next(&all).ok_or(ENODEV)?.clone())
    }

    /// The route that the connection is not on, if there is one.
    fn other_route(&self) -> Option<Route> {
        self.settings.other(self.candidate.as_ref()?.route)
    }

    #[inline(never)]
    fn resolve(&mut self) -> Result<Step, Fault> {
        (self.attempts.steps_taken, self.candidate) = (0, None);
        let chosen = self.choose();
        let chosen = self.proceed(chosen)?;
        let (port, peer, mut options) = (
            chosen.port.clone(),
            chosen.peer,
            chosen.options(&self.settings),
        );
        self.candidate = Some(chosen);

        let (status, layer) = (port.status()?, port.link_layer());
        match (status.lid, status.sm_lid) {
            (Some(lid), Some(sm)) => self.trace(&format_args!(
                "port {port} is active: {layer}, LID {lid}, subnet manager at LID {sm}, MTU {}",
                status.mtu
            )),
            _ => self.trace(&format_args!(
                "port {port} is active: {layer}, MTU {}",
                status.mtu
            )),
        }
        options.max_mtu = self.objections.mtu;
        let waker = self.shared.waker.clone();
        let query = PathQuery::start(&port, peer, options, move || waker.wake());
        Ok(Step::Resolve(
            query.map_err(|error| Fault::from(error).at(&port))?,
        ))
    }

    fn trace(&mut self, line: &dyn Display) {
        self.attempts.trace(&self.shared, line);
    }

    /// Starts to resolve `route` as the alternate of `path`.
    fn query_alternate(&self, route: Route, path: &Path, turn: usize) -> Result<PathQuery, Fault> {
        if let Some(reason) = self.objections.alternate {
            return Err(alternate::refused(reason));
        }
        let other = alternate::locate(&self.watch.fabric, &self.settings, route, path, turn)?;
        let options = other.options(&self.settings);
        alternate::query(&self.shared, path, options, (other.port, other.peer))
    }

    fn add_alternate(&mut self, path: Path) -> Result<Step, Fault> {
        match self
            .other_route()
            .map(|route| self.query_alternate(route, &path, 0))
        {
            Some(Ok(query)) => Ok(Step::ResolveAlternate(query, path)),
            // The obstacle is met again, and logged, once there is a connection.
            _ => self.request(&path),
        }
    }

    fn purpose(&self) -> Result<Purpose, Fault> {
        Ok(match &self.shared.generations {
            Some(generations) => Purpose::Channel(generations.attach()?),
            None => {
                let latency = self.shared.status.lock().latency.clone();
                Purpose::OurCheck(latency.map_or_else(Latency::new, Ok)?)
            }
        })
    }

    #[inline(never)]
    fn request(&mut self, path: &Path) -> Result<Step, Fault> {
        let source = path.source();
        self.trace(&format_args!(
            "GID {} at index {}",
            source.gid, source.index
        ));
        match source.netdev {
            Some(netdev) => self.trace(&format_args!("path over {netdev}: {path}")),
            None => self.trace(&format_args!("SA path record: {path}")),
        }

        if let Some(alternate) = path.alternate() {
            self.trace(&format_args!(
                "alternate path from {}: {alternate}",
                alternate.port()
            ));
        }
        let purpose = self.purpose()?;
        let trace = |line: &dyn Display| self.attempts.trace(&self.shared, line);
        let prepared = prepare::prepare(
            &self.shared,
            &self.settings,
            path.port(),
            None,
            purpose,
            trace,
        )?;
        let (port, service) = (
            self.settings.service,
            ServiceId::from_port(self.settings.service),
        );
        let connection = Connection::connect(prepared.qp, path, service, &prepared.hello.encode())?;
        self.trace(&format_args!(
            "REQ sent to {}, service {port} (ID {service})",
            path.dgid()
        ));
        Supervisor::new(Transport::Cm(connection), path, prepared.parts).map(Step::Talk)
    }

    #[inline(never)]
    fn talk(&mut self, mut peer: Supervisor) -> Step {
        let (ending, fault) = loop {
            match peer.poll() {
                Event::Nothing | Event::Verdict(_) => {
                    if let Some(route) = self.other_route() {
                        peer.arm(&self.shared, |path, turn| {
                            self.query_alternate(route, path, turn)
                        });
                    }
                    return Step::Talk(peer);
                }
                Event::Migrated(path) => {
                    self.shared
                        .log
                        .outcome(format_args!("migrated to {}: {path}", path.port()));
                    if let (Some(route), Some(candidate)) =
                        (self.other_route(), &mut self.candidate)
                    {
                        (candidate.route, candidate.port) = (route, path.port().clone());
                    }
                }
                Event::Established(theirs) => {
                    if let Err(errno) = self.established(&mut peer, &theirs) {
                        break (None, Some(errno.into()));
                    }
                }
                Event::Ended(ending) => break (Some(ending), ending.fault()),
                Event::Lost(fault) => break (None, Some(fault)),
            }
        };
        self.ended(peer, ending, fault)
    }

    /// Decides what follows a connection, or an attempt that got as far as its REQ.
    #[inline(never)]
    fn ended(&mut self, peer: Supervisor, ending: Option<Ending>, fault: Option<Fault>) -> Step {
        let (path, fault) = (
            peer.view.path.clone(),
            fault.map(|fault| peer.explain(fault)),
        );
        let (was_established, has_progressed) = (peer.is_established(), peer.has_progressed());
        self.hang_up(Step::Talk(peer));
        let Some(fault) = fault else {
            return self.finish(Ok(()));
        };
        let fault = fault.at(format_args!(
            "{}, service {}",
            path.dgid(),
            self.settings.service
        ));
        match (ending, &self.shared.generations) {
            (_, None) if was_established => self.finish(Err(fault)),
            (_, Some(_)) if was_established => self.reconnect(fault, has_progressed),
            (Some(Ending::Refused(refusal)), Some(_)) if refusal.reason == Reason::Restarted => {
                self.shared
                    .reset_channel("the secondary restarted or was reset");
                Step::Pause(Time::now(), self.attempts.next_pause())
            }
            (Some(Ending::Refused(refusal) | Ending::BadReply(refusal)), None)
                if !refusal.reason.is_temporary() =>
            {
                self.end_turn(Reach::RefusedForGood, fault)
            }
            // Each such answer takes something out of the request, so this cannot go on.
            (Some(Ending::Closed(error)), _) => match error.cause() {
                Cause::PeerMtu(mtu) if mtu < path.mtu() => {
                    self.shared.log.step(format_args!(
                        "the peer's port carries MTU {mtu}; trying that"
                    ));
                    self.objections.mtu = Some(mtu);
                    again_now()
                }
                Cause::Rejected(reason)
                    if alternate::is_refusal(reason) && path.alternate().is_some() =>
                {
                    self.objections.alternate = Some(reason);
                    again_now()
                }
                _ => self.retry(fault),
            },
            _ => self.retry(fault),
        }
    }

    /// A channel has lost its connection.
    fn reconnect(&mut self, fault: Fault, has_progressed: bool) -> Step {
        if let Some(Candidate { route, port, .. }) = self.candidate.take() {
            self.round.restart_with(route, &port);
            if fault.code != Code::Disconnected || !has_progressed {
                // Without memory for this, it only gets another turn.
                let _ = self.round.pass_over(route, &port);
            }
        }
        self.objections = Objections::default();
        self.shared.count_fault(fault);
        self.shared.set_state(State::Connecting);
        if has_progressed {
            self.attempts = Attempts::new();
        }
        Step::Pause(Time::now(), self.attempts.next_pause())
    }

    fn established(&mut self, peer: &mut Supervisor, theirs: &Hello) -> Result {
        let log = &self.shared.log;
        if !peer.is_manual() {
            log.step(format_args!(
                "REP from {}: window of {} frames; QP in RTR, then RTS",
                theirs.identity, theirs.window
            ));
            log.step(format_args!("RTU sent: connected, {}", peer.view.path));
        }
        self.shared.connected(&peer.view)?;
        peer.count_channel_connection(&self.shared);
        self.shared.set_state(State::Connected);
        Ok(())
    }

    fn retry(&mut self, fault: Fault) -> Step {
        let fault = self.explain(fault);
        self.end_turn(fault.code.into(), fault)
    }

    fn explain(&self, fault: Fault) -> Fault {
        match &self.candidate {
            Some(candidate) => candidate.explain(fault),
            None => fault,
        }
    }

    /// Goes on to the next candidate at once, or pauses when each has had its turn.
    #[inline(never)]
    fn end_turn(&mut self, reach: Reach, fault: Fault) -> Step {
        self.objections = Objections::default();
        self.round.note(reach, fault.clone());
        let has_next = self.candidate.take().is_some_and(|tried| {
            self.round.pass_over(tried.route, &tried.port).is_ok()
                && candidate::all(&self.watch.fabric, &self.settings)
                    .is_ok_and(|all| self.round.next(&all).is_some())
        });
        if has_next {
            // Otherwise `last_error` and the log would alternate between the candidates' faults.
            if self.shared.status.lock().fault.is_none() {
                self.shared.set_fault(fault);
            }
            return again_now();
        }
        let (reach, fault) = self.round.furthest.take().unwrap_or((reach, fault));
        self.round.restart();
        if reach == Reach::RefusedForGood {
            return self.finish(Err(fault));
        }
        self.shared.set_fault(fault);
        Step::Pause(Time::now(), self.attempts.next_pause())
    }

    /// Ends whatever `step` was doing. Afterwards the counters are final.
    fn hang_up(&self, step: Step) {
        if let Step::Talk(peer) = step {
            let view = peer.view.clone();
            drop(peer);
            self.shared.disconnected(&view);
        }
    }

    #[inline(never)]
    fn give_up(&mut self, step: Step) -> Step {
        let known = self.round.furthest.take().map(|(_, fault)| fault);
        let known = known.or_else(|| self.shared.status.lock().fault.clone());
        // The last attempt has found a path, whatever earlier ones said.
        let is_outdated = |fault: &Fault| {
            matches!(step, Step::Talk(_)) && Reach::from(fault.code) == Reach::NoPath
        };
        let fault = known
            .filter(|fault| !is_outdated(fault))
            .unwrap_or_else(|| {
                self.explain(match (&step, &self.candidate) {
                    (Step::Resolve(_), Some(Candidate { port, peer, .. })) => {
                        Code::NoPath.because(format_args!("{port}: nobody answers at {peer}"))
                    }
                    (Step::Offer(_), _) => {
                        Code::NoAnswer.because("nothing was written to remote_info")
                    }
                    _ => Code::NoAnswer.because("no answer from the peer"),
                })
            });
        self.hang_up(step);
        if self
            .shared
            .generations
            .as_ref()
            .is_some_and(|generations| generations.is_used())
        {
            self.shared.reset_channel("connect_timeout_ms has passed");
        }
        let ms = self.settings.connect_timeout().map_or(0, Delta::as_millis);
        self.finish(Err(fault.at(format_args!(
            "no connection within {ms} ms (connect_timeout_ms)"
        ))))
    }

    /// 0 was written to `run`.
    #[inline(never)]
    fn stop(&mut self) -> Step {
        // The check may just have ended by itself.
        let step = match core::mem::replace(&mut self.step, Step::Idle) {
            Step::Talk(peer) => self.talk(peer),
            step => step,
        };
        let (was_idle, was_connected) = (
            matches!(step, Step::Idle),
            matches!(&step, Step::Talk(peer) if peer.is_established()),
        );
        self.hang_up(step);
        if self.shared.generations.is_some() {
            self.shared.reset_channel("0 was written to run");
        }
        match self.settings.mode {
            _ if was_idle => Step::Idle,
            Mode::Channel => {
                (self.attempts, self.objections) = (Attempts::new(), Objections::default());
                again_now()
            }
            _ if was_connected && self.settings.count == 0 => self.finish(Ok(())),
            _ => {
                let obstacle = self.shared.status.lock().fault.clone();
                let stopped = Code::Stopped.because("stopped before the check was over");
                self.finish(Err(
                    obstacle.map_or(stopped, |fault| fault.at("stopped without a connection"))
                ))
            }
        }
    }

    #[inline(never)]
    fn finish(&mut self, result: Result<(), Fault>) -> Step {
        let shared = &self.shared;
        let mut status = shared.status.lock();
        (status.fault, status.exchange) = (result.clone().err(), None);
        if let Err(fault) = &result {
            status.count(Counter::Errors);
            shared.log.fault("fail: ", fault);
        } else {
            let totals = status.totals();
            let (mode, size) = (self.settings.mode.name(), self.settings.size);
            let verified = if matches!(self.settings.mode, Mode::Ping | Mode::Read) {
                Counter::RxMessages
            } else {
                Counter::TxMessages
            };
            let (messages, us) = (totals.get(verified), totals.get(Counter::ElapsedNs) / 1000);
            let network = status
                .latest
                .as_ref()
                .map_or(Text::EMPTY, |view| view.network());
            shared.log.outcome(format_args!(
                "pass: {mode}, {messages} messages of {size} bytes in {us} us, {network}"
            ));
        }
        drop(status);
        shared.set_state(State::Closed);
        shared.status.lock().set_outcome(if result.is_ok() {
            CheckResult::Pass
        } else {
            CheckResult::Fail
        });
        Step::Idle
    }
}
