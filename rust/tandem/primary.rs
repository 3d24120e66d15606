// SPDX-License-Identifier: GPL-2.0

//! The state machine of an endpoint that connects.
//!
//! Steps with large locals are `#[inline(never)]`, so that they share the stack in turn.

use crate::{
    alternate,
    fabric::{self, Watch},
    fault::{Code, Fault},
    manual::Offer,
    peer::{News, Peer, Transport},
    prepare::{self, Purpose},
    session::Ending,
    settings::{Route, Settings},
    stats::{Counter, Latency, Time},
    status::{Outcome, Shared, State},
};
use core::fmt::Display;
use kernel::{prelude::*, sync::Arc, time::Delta};
use rdma::{
    cm::{Connection, ServiceId},
    Address, Cause, Mtu, Path, PathQuery, Port,
};
use rdma_support::{random, worker::Job};
use tandem_protocol::{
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
    Resolve(PathQuery, Port, Address),
    /// For this path.
    ResolveAlternate(PathQuery, Path),
    /// With `connect=manual`, until `remote_info` is written.
    Offer(Offer),
    Talk(Peer),
}

/// The attempts since the last connection.
struct Effort {
    since: Time,
    failures: u32,
    /// A step is logged only by the first attempt that gets so far.
    steps_taken: u32,
    steps_logged: u32,
    /// What the peer's port has said that it carries, for the next attempt only.
    peer_mtu: Option<Mtu>,
}

impl Effort {
    fn new() -> Self {
        Self {
            since: Time::now(),
            failures: 0,
            steps_taken: 0,
            steps_logged: 0,
            peer_mtu: None,
        }
    }

    fn trace(&mut self, shared: &Shared, line: &dyn Display) {
        self.steps_taken += 1;
        if self.steps_taken > self.steps_logged {
            self.steps_logged = self.steps_taken;
            shared.log.step(line);
        }
    }

    /// Doubles with each failure. Half of it is random, so that many primaries spread out.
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
    effort: Effort,
    /// The one in use, or to try next.
    route: Route,
}

impl Job for Primary {
    fn run(&mut self) -> Option<Delta> {
        let orders = core::mem::take(&mut self.shared.status.lock().orders);
        if orders.start {
            self.settings = self.shared.status.lock().settings.clone();
            self.effort = Effort::new();
            self.step = again_now();
            self.route = Route::Main;
        }
        if orders.stop {
            self.step = self.stop();
        }
        let step = core::mem::replace(&mut self.step, Step::Idle);
        self.step = self.advance(step);

        let wait = match &self.step {
            Step::Idle => return None,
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
            effort: Effort::new(),
            route: Route::Main,
        }
    }

    /// How much longer to try to connect.
    fn patience(&self) -> Option<Delta> {
        self.settings
            .connect_timeout()
            .map(|limit| limit - self.effort.since.elapsed())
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
            Step::Pause(..) => self.resolve().unwrap_or_else(|fault| self.retry(fault)),
            Step::Resolve(mut query, port, peer) => match query.poll() {
                None => Step::Resolve(query, port, peer),
                Some(path) => {
                    let talk = path
                        .map_err(Fault::from)
                        .and_then(|path| self.add_alternate(path));
                    talk.unwrap_or_else(|fault| self.retry(fault.at(port)))
                }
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

    /// The port and the peer of the route whose turn it is, or else of the other.
    fn choose(&mut self) -> Result<(Port, Address), Fault> {
        let (fabric, settings) = (&self.watch.fabric, &self.settings);
        if settings.peer.is_none() {
            let (port, gid) = fabric::choose_own_address(fabric.ports(settings.device)?)?;
            return Ok((port, Address::Gid(gid)));
        }
        let choose = |route| -> Result<_, Fault> {
            let (ports, peer) = fabric.route(settings, route)?;
            Ok((fabric::choose(ports, peer, self.effort.failures)?, peer))
        };
        choose(self.route).or_else(|fault| {
            let Some(other) = settings.other(self.route) else {
                return Err(fault);
            };
            let chosen =
                choose(other)
                    .map_err(|theirs| if other == Route::Main { theirs } else { fault })?;
            self.route = other;
            Ok(chosen)
        })
    }

    fn switch_route(&mut self) {
        self.route = self.settings.other(self.route).unwrap_or(self.route);
    }

    #[inline(never)]
    fn resolve(&mut self) -> Result<Step, Fault> {
        self.effort.steps_taken = 0;
        let chosen = self.choose();
        let (port, peer) = self.proceed(chosen)?;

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
        let (mut options, waker) = (self.settings.path, self.shared.waker.clone());
        options.max_mtu = self.effort.peer_mtu.take();
        let query = PathQuery::start(&port, peer, options, move || waker.wake());
        Ok(Step::Resolve(
            query.map_err(|error| Fault::from(error).at(&port))?,
            port,
            peer,
        ))
    }

    fn trace(&mut self, line: &dyn Display) {
        self.effort.trace(&self.shared, line);
    }

    /// Starts to resolve `route` as the alternate of `path`.
    fn query_alternate(&self, route: Route, path: &Path) -> Result<PathQuery, Fault> {
        let ends = alternate::locate(&self.watch.fabric, &self.settings, route, path)?;
        alternate::query(&self.shared, path, self.settings.path, ends)
    }

    fn add_alternate(&mut self, path: Path) -> Result<Step, Fault> {
        let other = self.settings.other(self.route);
        match other.map(|route| self.query_alternate(route, &path)) {
            Some(Ok(query)) => Ok(Step::ResolveAlternate(query, path)),
            // The obstacle is met again, and logged, once there is a connection.
            _ => self.request(&path),
        }
    }

    fn purpose(&self) -> Result<Purpose, Fault> {
        Ok(match &self.shared.hub {
            Some(hub) => Purpose::Channel(hub.attach()?),
            None => {
                let latency = self.shared.status.lock().latency.clone();
                Purpose::OurCheck(latency.map_or_else(Latency::new, Ok)?)
            }
        })
    }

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
        let trace = |line: &dyn Display| self.effort.trace(&self.shared, line);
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
        Peer::new(Transport::Cm(connection), path, prepared.parts).map(Step::Talk)
    }

    fn talk(&mut self, mut peer: Peer) -> Step {
        let (ending, fault) = loop {
            match peer.poll() {
                News::Nothing | News::Verdict(_) => {
                    if let Some(route) = self.settings.other(self.route) {
                        peer.arm(&self.shared, |path| self.query_alternate(route, path));
                    }
                    return Step::Talk(peer);
                }
                News::Migrated(path) => {
                    self.shared
                        .log
                        .outcome(format_args!("migrated to {}: {path}", path.port()));
                    self.switch_route();
                }
                News::Established(theirs) => {
                    if let Err(errno) = self.established(&peer, &theirs) {
                        break (None, Some(errno.into()));
                    }
                }
                News::Ended(ending) => break (Some(ending), ending.fault()),
                News::Lost(fault) => break (None, Some(fault)),
            }
        };
        let path = &peer.view.path;
        let (was_established, dgid, our_mtu) = (peer.is_established(), path.dgid(), path.mtu());
        self.hang_up(Step::Talk(peer));
        let Some(fault) = fault else {
            return self.finish(Ok(()));
        };
        let fault = fault.at(format_args!("{dgid}, service {}", self.settings.service));
        match (ending, &self.shared.hub) {
            (_, None) if was_established => self.finish(Err(fault)),
            (_, Some(_)) if was_established => {
                self.turn_from(fault.code);
                self.shared.count_fault(fault);
                self.shared.set_state(State::Connecting);
                self.effort = Effort::new();
                Step::Pause(Time::now(), self.effort.next_pause())
            }
            (Some(Ending::Refused(refusal)), Some(_)) if refusal.reason == Reason::Restarted => {
                self.shared
                    .reset_channel("the secondary restarted or was reset");
                Step::Pause(Time::now(), self.effort.next_pause())
            }
            (Some(Ending::Refused(refusal) | Ending::BadReply(refusal)), None)
                if !refusal.reason.is_temporary() =>
            {
                self.finish(Err(fault))
            }
            (Some(Ending::Closed(error)), _) => match error.cause() {
                // Each such answer lowers the MTU, so this cannot go on.
                Cause::PeerMtu(mtu) if mtu < our_mtu => {
                    self.shared.log.step(format_args!(
                        "the peer's port carries MTU {mtu}; trying that"
                    ));
                    self.effort.peer_mtu = Some(mtu);
                    again_now()
                }
                _ => self.retry(fault),
            },
            _ => self.retry(fault),
        }
    }

    fn established(&mut self, peer: &Peer, theirs: &Hello) -> Result {
        let log = &self.shared.log;
        if !peer.is_manual() {
            log.step(format_args!(
                "REP from {}: window of {} frames; QP in RTR, then RTS",
                theirs.identity, theirs.window
            ));
            log.step(format_args!("RTU sent: connected, {}", peer.view.path));
        }
        self.shared.connected(&peer.view)?;
        self.shared.channel_connected();
        self.shared.set_state(State::Connected);
        Ok(())
    }

    /// Gives the other route the next turn, unless `code` shows that this one reaches the peer.
    fn turn_from(&mut self, code: Code) {
        use Code::{Disconnected, NoListener, Rejected, StaleConnection};
        if !matches!(code, Disconnected | NoListener | Rejected | StaleConnection) {
            self.switch_route();
        }
    }

    fn retry(&mut self, fault: Fault) -> Step {
        self.turn_from(fault.code);
        self.shared.set_fault(fault);
        Step::Pause(Time::now(), self.effort.next_pause())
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
        let known = self.shared.status.lock().fault.clone();
        let fault = known.unwrap_or_else(|| match &step {
            Step::Resolve(_, port, peer) => {
                Code::NoPath.because(format_args!("{port}: nobody answers at {peer}"))
            }
            Step::Offer(_) => Code::NoAnswer.because("nothing was written to remote_info"),
            _ => Code::NoAnswer.because("no answer from the peer"),
        });
        self.hang_up(step);
        if self.shared.hub.as_ref().is_some_and(|hub| hub.is_used()) {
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
        if self.shared.hub.is_some() {
            self.shared.reset_channel("0 was written to run");
        }
        match self.settings.mode {
            _ if was_idle => Step::Idle,
            Mode::Channel => {
                self.effort = Effort::new();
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
            shared.log.outcome(format_args!(
                "pass: {mode}, {messages} messages of {size} bytes in {us} us"
            ));
        }
        drop(status);
        shared.set_state(State::Closed);
        shared.status.lock().set_outcome(if result.is_ok() {
            Outcome::Pass
        } else {
            Outcome::Fail
        });
        Step::Idle
    }
}
