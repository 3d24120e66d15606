// SPDX-License-Identifier: GPL-2.0

//! A simulated secondary. It runs the real admission code, and checks each answer.

use crate::{
    common::{hello, Dice, Seed},
    connection::{after, instant, End, Reply, Shared},
    fabric::{between, Fabric, Fault, Ms, Port},
    tally::Tally,
    Scenario, LONGEST_TEARDOWN,
};
use rdma_address::{Address, Gid, PKey};
use std::{
    cmp::Reverse,
    collections::{BinaryHeap, VecDeque},
    time::Duration,
};
use tandem_protocol::{
    channel::{Admission, Pairing},
    policy::{
        admission::{self, RequestPath},
        ReconnectDeadline,
    },
    wire::{
        hello::{Hello, Mode},
        refusal::{Reason, Refusal},
        Side,
    },
};

/// The documented limit, stated here so that a change of the constant is noticed.
const MAX_CHECKS: usize = 256;
const OTHER_PARTITION: PKey = PKey::new(0x8001).unwrap();

pub struct Request {
    pub from: Port,
    /// Whether the scenario means `allow` to cover the sender.
    pub is_welcome: bool,
    pub pkey: PKey,
    pub hello: Hello,
    pub sender: Sender,
}

pub enum Sender {
    /// The primary under test.
    Primary(Shared),
    /// Some other primary, which keeps its connection until this time.
    Other(Ms),
}

impl RequestPath for Request {
    fn peer_gid(&self) -> Gid {
        self.from.gid
    }

    fn is_from(&self, address: Address) -> bool {
        self.from.has(address)
    }

    fn is_on_netdev(&self, netdev: &str) -> bool {
        netdev.parse() == Ok(self.from.network)
    }

    fn is_on_served_port(&self) -> bool {
        true
    }

    fn pkey(&self) -> PKey {
        self.pkey
    }

    fn has_fast_registration(&self) -> bool {
        true
    }
}

/// Times, of which the earliest comes first.
type Timers = BinaryHeap<Reverse<Ms>>;

fn pop_due(timers: &mut Timers, now: Ms) -> bool {
    timers.peek().is_some_and(|&Reverse(time)| time <= now) && timers.pop().is_some()
}

pub struct Secondary<'a> {
    scenario: &'a Scenario,
    dice: Seed,
    tally: &'a Tally,
    queue: VecDeque<Request>,
    /// The connections of the primary under test, with its hellos.
    accepted: Vec<(End, Hello)>,
    /// When each of the other primaries' checks ends.
    other_checks: Timers,
    /// When each dropped QP is destroyed.
    dropped: Timers,
    pairing: Pairing,
    has_connected: bool,
    deadline: ReconnectDeadline,
    /// How many of the other primaries' requests were admitted.
    pub others_admitted: usize,
}

impl<'a> Secondary<'a> {
    pub fn new(scenario: &'a Scenario, mut dice: Seed, tally: &'a Tally) -> Self {
        Self {
            scenario,
            pairing: Pairing::new(dice.roll(usize::MAX) as u64),
            dice,
            tally,
            queue: VecDeque::new(),
            accepted: Vec::new(),
            other_checks: Timers::new(),
            dropped: Timers::new(),
            has_connected: false,
            deadline: ReconnectDeadline::default(),
            others_admitted: 0,
        }
    }

    /// Queues a REQ, or returns the CM's own answer to it.
    pub fn receive(&mut self, fabric: &Fabric, request: Request) -> Option<Reply> {
        if fabric.has(Fault::SecondaryDown) {
            return Some(Reply::NoListener);
        }
        if !admission::may_queue(self.queue.len()) {
            self.tally.count("queue full");
            return Some(Reply::QueueFull);
        }
        self.queue.push_back(request);
        assert!(self.queue.len() <= MAX_CHECKS + 1, "too many queued REQs");
        None
    }

    /// Another primary asks for a check that lasts until `end`.
    pub fn receive_other(&mut self, fabric: &Fabric, is_welcome: bool, pkey: PKey, end: Ms) {
        let senders = match is_welcome {
            true => &self.scenario.welcome,
            false => &self.scenario.unwelcome,
        };
        let request = Request {
            from: senders[self.dice.roll(senders.len())],
            is_welcome,
            pkey,
            hello: hello(Mode::Ping),
            sender: Sender::Other(end),
        };
        self.receive(fabric, request);
    }

    /// Runs the worker once, and returns when it wants to run again.
    pub fn run(&mut self, fabric: &Fabric) -> Option<Ms> {
        let now = fabric.now;
        if fabric.starting(Fault::SecondaryDown).is_some() {
            self.restart(fabric);
        }
        if let Some(span) = fabric.starting(Fault::Flood) {
            self.flood(fabric, span.end);
        }
        while pop_due(&mut self.dropped, now) {}
        while pop_due(&mut self.other_checks, now) {
            self.drop_qp(now);
        }
        for index in (0..self.accepted.len()).rev() {
            if self.has_ended(fabric, index) {
                self.close(fabric, index);
            }
        }
        if self.time_left(now) == Some(Duration::ZERO) {
            self.tally.count("the secondary's timeout");
            self.reset_channel(fabric);
        }
        self.answer_queue(fabric);

        let polls = (self.accepted.iter()).map(|(end, _)| end.keepalive.poll_period());
        let delays = polls.chain(self.time_left(now)).map(|it| after(now, it));
        let timers = [self.dropped.peek(), self.other_checks.peek()];
        delays
            .chain(timers.into_iter().flatten().map(|it| it.0))
            .min()
    }

    fn restart(&mut self, fabric: &Fabric) {
        // After a crash, nobody tells the primary.
        if self.dice.roll(2) == 0 {
            (self.accepted.drain(..)).for_each(|(end, _)| end.close(fabric));
        }
        let dice = Seed(self.dice.roll(usize::MAX) as u64);
        *self = Self::new(self.scenario, dice, self.tally);
    }

    /// Two bursts, each longer than the queue. The checks end in a few batches, the last at `end`.
    fn flood(&mut self, fabric: &Fabric, end: Ms) {
        for _ in 0..2 {
            for _ in 0..300 {
                let is_welcome = self.scenario.allow.is_empty() || self.dice.roll(4) != 0;
                let pkey = [PKey::DEFAULT, OTHER_PARTITION][usize::from(self.dice.roll(8) == 0)];
                let end = end - (end - fabric.now) * between(&mut self.dice, 0..3) / 3;
                self.receive_other(fabric, is_welcome, pkey, end);
            }
            self.answer_queue(fabric);
        }
    }

    fn has_ended(&mut self, fabric: &Fabric, index: usize) -> bool {
        let (end, hello) = &mut self.accepted[index];
        if !end.keepalive.is_established() && end.connection.borrow().is_rtu_sent {
            end.establish(fabric.now, hello);
            if hello.mode == Mode::Channel && !std::mem::replace(&mut self.has_connected, true) {
                end.progress.paired();
            }
        }
        end.poll(fabric).is_some()
            || end.keepalive.is_established() && fabric.has(Fault::SecondaryHangsUp)
    }

    fn drop_qp(&mut self, now: Ms) {
        let delay = LONGEST_TEARDOWN >> self.dice.roll(4);
        self.dropped.push(Reverse(now + delay));
    }

    fn close(&mut self, fabric: &Fabric, index: usize) {
        let (end, hello) = self.accepted.remove(index);
        if hello.mode == Mode::Channel {
            (self.deadline).disconnected(instant(fabric.now), end.progress.is_made());
        }
        end.close(fabric);
        self.drop_qp(fabric.now);
    }

    fn channel(&self) -> Option<usize> {
        (self.accepted.iter()).position(|(_, hello)| hello.mode == Mode::Channel)
    }

    fn close_channel(&mut self, fabric: &Fabric) {
        if let Some(index) = self.channel() {
            self.close(fabric, index);
        }
    }

    fn reset_channel(&mut self, fabric: &Fabric) {
        self.close_channel(fabric);
        self.pairing = self.pairing.successor(self.dice.roll(usize::MAX) as u64);
        self.has_connected = false;
        self.deadline.stop();
    }

    fn time_left(&self, now: Ms) -> Option<Duration> {
        let is_established = |index: usize| self.accepted[index].0.keepalive.is_established();
        let timeout = self.scenario.secondary_timeout.map(Duration::from_millis);
        (self.deadline).time_left(
            instant(now),
            timeout,
            self.channel().is_some_and(is_established),
        )
    }

    fn connections(&self) -> usize {
        self.accepted.len() + self.other_checks.len()
    }

    fn checks(&self) -> usize {
        self.connections() - usize::from(self.channel().is_some())
    }

    fn queue_pairs(&self) -> usize {
        self.connections() + self.dropped.len()
    }

    fn answer_queue(&mut self, fabric: &Fabric) {
        while admission::may_answer(self.queue_pairs(), self.connections()) {
            let Some(request) = self.queue.pop_front() else {
                return;
            };
            self.answer(fabric, request);
            assert!(self.checks() <= MAX_CHECKS, "too many checks");
            // The channel has one QP, and a second while its connection is being replaced.
            assert!(self.queue_pairs() <= MAX_CHECKS + 2, "too many QPs");
        }
        assert!(!self.dropped.is_empty(), "REQs wait for nothing");
    }

    fn answer(&mut self, fabric: &Fabric, request: Request) {
        let reply = match self.admit(fabric, &request) {
            Ok(()) => Reply::Accepted(Hello {
                incarnation: self.pairing.incarnation(),
                resumes: self.pairing.resumes(),
                timeout_ms: self.scenario.peer_timeout_ms[1],
                ..request.hello
            }),
            Err(refusal) => Reply::Refused(refusal),
        };
        match (request.sender, reply) {
            (Sender::Primary(connection), _) => {
                connection.borrow_mut().reply = Some(reply);
                if let Reply::Accepted(ours) = reply {
                    let end = End::new(fabric.now, connection, Side::Secondary, ours.timeout_ms);
                    self.accepted.push((end, request.hello));
                }
            }
            (Sender::Other(end), Reply::Accepted(_)) => {
                self.others_admitted += 1;
                self.other_checks.push(Reverse(end.max(fabric.now + 1)));
            }
            (Sender::Other(_), _) => {}
        }
    }

    fn admit(&mut self, fabric: &Fabric, request: &Request) -> Result<(), Refusal> {
        let pkey = match fabric.has(Fault::SecondaryInOtherPartition) {
            true => OTHER_PARTITION,
            false => PKey::DEFAULT,
        };
        let (allow, bytes) = (self.scenario.allow.iter().copied(), request.hello.encode());
        let answer = admission::admit(allow, Some(pkey), false, self.checks(), request, &bytes);

        let is_check = request.hello.mode != Mode::Channel;
        let (expected, label) = if !request.is_welcome {
            (Err(Reason::NotAllowed), "not allowed")
        } else if request.pkey != pkey {
            (Err(Reason::WrongPartition), "wrong partition")
        } else if is_check && self.checks() == MAX_CHECKS {
            (Err(Reason::Full), "full")
        } else {
            (Ok(()), "admitted")
        };
        let outcome = answer.map(drop).map_err(|refusal| refusal.reason);
        assert_eq!(outcome, expected, "a REQ from {:?}", request.from);
        self.tally.count(label);

        let hello = answer?;
        if fabric.has(Fault::SecondaryOutOfMemory) {
            return Err(Reason::Resources.into());
        }
        if !is_check {
            match self.pairing.admit(&hello) {
                Admission::Refuse(reason) => return Err(reason.into()),
                Admission::Reset => self.reset_channel(fabric),
                Admission::Join => self.close_channel(fabric),
            }
            self.pairing.pair(&hello);
            self.deadline.admitted(instant(fabric.now));
        }
        Ok(())
    }
}
