// SPDX-License-Identifier: GPL-2.0

//! A simulated primary. Like the kernel's, it only carries out what the real `Connector` decides.

use crate::{
    common::{hello, Dice, Seed},
    connection::{after, instant, Connection, End, Ending, Reply},
    fabric::{between, Fabric, Fault, Ms, Path},
    monitor::Monitor,
    secondary::{Request, Secondary, Sender},
    tally::Tally,
    Scenario, CM_TIMEOUT, LONGEST_QUERY, LONGEST_TEARDOWN,
};
use rdma_address::{Address, PKey};
use std::time::Duration;
use tandem_protocol::{
    channel::Pairing,
    policy::{self, ports, Connector, Failure, List, Next, OutOfMemory, Platform, Route, Stage},
    wire::{
        hello::{Hello, Mode},
        refusal::Reason,
        Side,
    },
};

/// A local port's index, and the generation of its adapter.
type PortId = (usize, usize);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Candidate {
    pub route: Route,
    pub port: PortId,
}

impl policy::Candidate for Candidate {
    type Port = PortId;

    fn route(&self) -> Route {
        self.route
    }

    fn port(&self) -> &PortId {
        &self.port
    }

    fn move_to(&mut self, route: Route, port: PortId) {
        *self = Self { route, port };
    }
}

impl List<Candidate> for Vec<Candidate> {
    fn push(&mut self, candidate: Candidate) -> Result<(), OutOfMemory> {
        Vec::push(self, candidate);
        Ok(())
    }

    fn clear(&mut self) {
        Vec::clear(self);
    }
}

pub enum Simulated {}

impl Platform for Simulated {
    type Candidate = Candidate;
    type Candidates = Vec<Candidate>;
    type Fault = Stage;
    type Mtu = u32;
    type RejectReason = ();

    fn stage(fault: &Stage) -> Stage {
        *fault
    }
}

/// Narrows the candidates that the `Connector` sees, so that a test can impose another rotation.
pub trait Rotation: Default {
    fn narrow(&mut self, all: Vec<Candidate>) -> Vec<Candidate> {
        all
    }

    fn failed(&mut self, _stage: Stage, _was_established: bool) {}
}

/// Leaves the rotation to the `Connector`.
#[derive(Default)]
pub struct Unchanged;

impl Rotation for Unchanged {}

enum Step {
    /// The primary has failed, and the user starts it again at this time.
    Idle(Ms),
    Pause,
    /// The path query ends at this time.
    Resolve(Ms),
    /// The REQ had this MTU. Unless it is answered, the CM gives up at this time.
    Handshake(End, u32, Ms),
    Connected(End),
}

pub struct Primary<'a, R> {
    scenario: &'a Scenario,
    dice: Seed,
    tally: &'a Tally,
    connector: Connector<Simulated>,
    rotation: R,
    monitor: Monitor,
    step: Step,
    events_seen: u64,
    /// When the last QP is destroyed.
    teardown: Ms,
    pairing: Pairing,
}

fn connector(scenario: &Scenario, now: Ms) -> Connector<Simulated> {
    let timeout = scenario.connect_timeout.map(Duration::from_millis);
    Connector::new(instant(now), scenario.is_channel, timeout)
}

impl<'a, R: Rotation> Primary<'a, R> {
    pub fn new(scenario: &'a Scenario, mut dice: Seed, tally: &'a Tally) -> Self {
        Self {
            scenario,
            pairing: Pairing::new(dice.roll(usize::MAX) as u64),
            dice,
            tally,
            connector: connector(scenario, 0),
            rotation: R::default(),
            monitor: Monitor::new(scenario.connect_timeout),
            step: Step::Pause,
            events_seen: 0,
            teardown: 0,
        }
    }

    /// Whether both ends have the connection, and its path carries data.
    pub fn is_working(&self, fabric: &Fabric) -> bool {
        matches!(&self.step, Step::Connected(end) if end.connection.borrow().is_working(fabric))
    }

    /// Whether a reply or a DREQ has arrived, which wakes the worker.
    pub fn has_cm_event(&self, fabric: &Fabric) -> bool {
        let (Step::Handshake(end, ..) | Step::Connected(end)) = &self.step else {
            return false;
        };
        let connection = end.connection.borrow();
        let is_answered = connection.reply.is_some() && !connection.is_rtu_sent;
        connection.is_closed || is_answered && fabric.is_up(connection.path)
    }

    /// Runs the worker once, and returns when it wants to run again.
    pub fn run(&mut self, fabric: &Fabric, secondary: &mut Secondary<'_>) -> Ms {
        let now = fabric.now;
        let mut step = std::mem::replace(&mut self.step, Step::Pause);
        let is_reset = self.scenario.is_channel && fabric.starting(Fault::UserReset).is_some();
        if is_reset && !matches!(step, Step::Idle(_)) {
            self.hang_up(fabric, std::mem::replace(&mut step, Step::Pause));
            self.reset_channel();
            self.connector.restart(instant(now));
            self.monitor.restart(now);
        }
        step = self.advance(fabric, secondary, step);

        let mut time_left = None;
        if !matches!(step, Step::Idle(_) | Step::Connected(_)) {
            time_left = self.connector.time_left(instant(now));
            let gives_up = time_left.is_some_and(|left| left.is_zero());
            self.monitor.check_timeout(now, gives_up);
            if gives_up {
                self.tally.count("connect timeout");
                self.hang_up(fabric, step);
                self.reset_channel();
                (step, time_left) = (self.stop(now), None);
            }
        }
        let wake = match &step {
            Step::Idle(time) | Step::Resolve(time) => *time,
            Step::Pause => after(now, self.connector.pause_left(instant(now))).max(self.teardown),
            Step::Handshake(end, _, limit) => after(now, end.keepalive.poll_period()).min(*limit),
            Step::Connected(end) => after(now, end.keepalive.poll_period()),
        };
        self.step = step;
        time_left.map_or(wake, |left| wake.min(after(now, left)))
    }

    fn advance(&mut self, fabric: &Fabric, secondary: &mut Secondary<'_>, step: Step) -> Step {
        let now = fabric.now;
        let changed = std::mem::replace(&mut self.events_seen, fabric.events) != fabric.events;
        match step {
            Step::Idle(time) | Step::Resolve(time) if now < time => step,
            Step::Idle(_) => {
                (self.connector, self.rotation) = (connector(self.scenario, now), R::default());
                self.monitor.restart(now);
                Step::Pause
            }
            Step::Pause => {
                match (self.connector).may_start(instant(now), changed, now < self.teardown) {
                    true => self.resolve(fabric),
                    false => Step::Pause,
                }
            }
            Step::Resolve(_) => self.request(fabric, secondary),
            Step::Handshake(end, mtu, limit) => self.handshake(fabric, end, mtu, limit),
            Step::Connected(end) => self.supervise(fabric, end),
        }
    }

    fn peer(&self, route: Route) -> Option<(Address, Option<usize>)> {
        self.scenario.routes.get(route as usize).copied()
    }

    fn resolve(&mut self, fabric: &Fabric) -> Step {
        assert!(fabric.now >= self.teardown, "the last QP still exists");
        let all = self.rotation.narrow(candidates(self.scenario, fabric));
        let chosen = self.connector.choose(&all).copied();
        let has_alternate = self.connector.alternate_rejection().is_none();
        (self.monitor).attempt(fabric, (chosen, self.connector.max_mtu(), has_alternate));
        match chosen {
            Some(_) => Step::Resolve(fabric.now + between(&mut self.dice, 1..LONGEST_QUERY)),
            None => self.fail(fabric, Failure::Other, Stage::NoPath),
        }
    }

    /// A path of the other route from another port of the same InfiniBand adapter.
    fn alternate(&self, fabric: &Fabric, route: Route, path: Path) -> Option<Path> {
        let (peer, _) = self.peer(route.other())?;
        let port = |index: usize| {
            (
                fabric.local[index].adapter,
                fabric.local[index].lid.is_some(),
            )
        };
        let is_sibling = |it: &Candidate| {
            it.route != route && it.port.0 != path.local && port(it.port.0) == port(path.local)
        };
        let other = candidates(self.scenario, fabric)
            .into_iter()
            .find(is_sibling)?;
        let is_wanted = port(path.local).1 && self.connector.alternate_rejection().is_none();
        fabric.resolve(other.port.0, peer).filter(|_| is_wanted)
    }

    fn request(&mut self, fabric: &Fabric, secondary: &mut Secondary<'_>) -> Step {
        let Candidate { route, port } = *self.connector.candidate().unwrap();
        let path = fabric.resolve(port.0, self.peer(route).unwrap().0);
        let Some(path) = path.filter(|_| fabric.generation(port.0) == Some(port.1)) else {
            return self.fail(fabric, Failure::Other, Stage::NoPath);
        };
        let (from, to) = (fabric.local[path.local], fabric.remote[path.remote]);
        let mtu = self.connector.max_mtu().unwrap_or(from.mtu);
        let alternate = self.alternate(fabric, route, path);
        let connection = Connection::new(path, alternate);
        let hello = Hello {
            incarnation: self.pairing.incarnation(),
            resumes: self.pairing.resumes(),
            timeout_ms: self.scenario.peer_timeout_ms[0],
            ..hello([Mode::Ping, Mode::Channel][usize::from(self.scenario.is_channel)])
        };
        let end = End::new(
            fabric.now,
            connection.clone(),
            Side::Primary,
            hello.timeout_ms,
        );
        if fabric.has(Fault::HandshakesStall) {
            return Step::Handshake(end, mtu, Ms::MAX);
        }
        let reply = if fabric.has(Fault::RequestsLost) {
            None
        } else if to.mtu < mtu {
            Some(Reply::Mtu(to.mtu))
        } else if alternate.is_some_and(|it| fabric.remote[it.remote].adapter != to.adapter) {
            Some(Reply::BadAlternate)
        } else {
            let request = Request {
                from,
                is_welcome: true,
                pkey: PKey::DEFAULT,
                hello,
                sender: Sender::Primary(connection.clone()),
            };
            secondary.receive(fabric, request)
        };
        connection.borrow_mut().reply = reply;
        Step::Handshake(end, mtu, fabric.now + CM_TIMEOUT)
    }

    fn handshake(&mut self, fabric: &Fabric, mut end: End, mtu: u32, limit: Ms) -> Step {
        let reply = {
            let connection = end.connection.borrow();
            connection.reply.filter(|_| fabric.is_up(connection.path))
        };
        let is_channel = self.scenario.is_channel;
        let failure = match reply {
            None => match end.poll(fabric) {
                None if fabric.now < limit => return Step::Handshake(end, mtu, limit),
                Some(Ending::HandshakeOverdue) => {
                    self.tally.count("handshake overdue");
                    Failure::Other
                }
                _ => Failure::Other,
            },
            Some(Reply::Accepted(theirs))
                if is_channel && !self.pairing.is_answered_by(&theirs) =>
            {
                Failure::BadReply(Reason::Restarted.into())
            }
            Some(Reply::Accepted(theirs)) => {
                end.connection.borrow_mut().is_rtu_sent = true;
                end.establish(fabric.now, &theirs);
                let is_first = is_channel && !self.pairing.is_paired();
                if is_first {
                    self.pairing.pair(&theirs);
                    end.progress.paired();
                }
                self.monitor.connected(is_first);
                return Step::Connected(end);
            }
            Some(Reply::Refused(refusal)) => Failure::Refused(refusal),
            Some(Reply::NoListener | Reply::QueueFull) => Failure::Other,
            Some(Reply::Mtu(supported)) => Failure::MtuRejected {
                requested: mtu,
                supported,
            },
            Some(Reply::BadAlternate) => Failure::AlternateRejected(()),
        };
        self.hang_up(fabric, Step::Connected(end));
        let stage = reply.map_or(Stage::NoAnswer, |_| Stage::Answered);
        self.fail(fabric, failure, stage)
    }

    fn supervise(&mut self, fabric: &Fabric, mut end: End) -> Step {
        let Candidate { route, port } = *self.connector.candidate().unwrap();
        let is_removed = fabric.generation(port.0) != Some(port.1);
        {
            let mut connection = end.connection.borrow_mut();
            let is_broken = !fabric.is_up(connection.path);
            let is_usable = |path: &mut Path| is_broken && fabric.is_up(*path);
            if let Some(path) = connection.alternate.take_if(is_usable) {
                self.tally.count("migration");
                connection.path = path;
                self.connector.migrated(route.other(), (path.local, port.1));
            }
        }
        let ending = end.poll(fabric);
        let has_progressed = end.progress.is_made();
        (self.monitor).check_progress(fabric, &end.connection.borrow(), has_progressed);
        if ending.is_none() && !is_removed {
            return Step::Connected(end);
        }
        self.monitor.lost(fabric.now, has_progressed);
        self.tally.count(match has_progressed {
            true => "lost after progress",
            false => "lost without progress",
        });
        self.hang_up(fabric, Step::Connected(end));
        let is_disconnect = ending == Some(Ending::Closed);
        let stage = [Stage::NoAnswer, Stage::Answered][usize::from(is_disconnect)];
        let failure = Failure::Lost {
            is_disconnect,
            has_progressed,
        };
        self.fail(fabric, failure, stage)
    }

    fn fail(&mut self, fabric: &Fabric, failure: Failure<Simulated>, stage: Stage) -> Step {
        let was_established = matches!(failure, Failure::Lost { .. });
        let (now, random) = (instant(fabric.now), self.dice.roll(usize::MAX) as u64);
        let all = || self.rotation.narrow(candidates(self.scenario, fabric));
        let next = self.connector.failed(now, random, failure, stage, all);
        self.tally.count(match next {
            Next::OtherCandidate(_) => "other candidate",
            Next::LowerMtu(_) => "lower MTU",
            Next::OmitAlternate => "omit alternate",
            Next::BackOff(_) => "back off",
            Next::Reconnect(_) => "reconnect",
            Next::ResetChannel => "reset channel",
            Next::Fail(_) if was_established => "check lost",
            Next::Fail(_) => "check refused",
        });
        match next {
            Next::LowerMtu(_) | Next::OmitAlternate => {}
            Next::ResetChannel => self.reset_channel(),
            Next::Fail(_) => {
                assert!(!self.scenario.is_channel, "a channel gave up");
                return self.stop(fabric.now);
            }
            _ => self.rotation.failed(stage, was_established),
        }
        Step::Pause
    }

    fn hang_up(&mut self, fabric: &Fabric, step: Step) {
        if let Step::Handshake(end, ..) | Step::Connected(end) = step {
            end.close(fabric);
            self.teardown = fabric.now + between(&mut self.dice, 0..LONGEST_TEARDOWN);
        }
    }

    fn stop(&mut self, now: Ms) -> Step {
        Step::Idle(now + between(&mut self.dice, 1..500))
    }

    fn reset_channel(&mut self) {
        self.pairing = self.pairing.successor(self.dice.roll(usize::MAX) as u64);
    }
}

/// The candidates of both routes, as the real port choice gives them.
fn candidates(scenario: &Scenario, fabric: &Fabric) -> Vec<Candidate> {
    let mut all = Vec::new();
    for (route, &(peer, device)) in [Route::Main, Route::Alternate]
        .into_iter()
        .zip(&scenario.routes)
    {
        let is_named = |port: usize| device.is_none_or(|named| named == port);
        let mut present: Vec<_> = (0..fabric.local.len())
            .filter(|&port| is_named(port) && fabric.generation(port).is_some())
            .collect();
        let selected = ports::select(fabric, &mut present, peer, device.is_some());
        all.extend(selected.unwrap_or_default().iter().map(|&port| Candidate {
            route,
            port: (port, fabric.generation(port).unwrap()),
        }));
    }
    all
}
