// SPDX-License-Identifier: GPL-2.0

//! The state machine of an endpoint that listens.
//!
//! Steps with large locals are `#[inline(never)]`, so that they share the stack in turn.

use crate::{
    config::Settings,
    connection::{
        alternate,
        prepare::{self, Purpose},
        session::Ending,
        stats::{Counter, Time},
        supervisor::{Event, Supervisor, Transport},
    },
    control::sysfs,
    endpoint::{
        manual::Offer,
        status::{Shared, State},
    },
    fabric::{
        self,
        fault::{Code, Fault},
        Watch,
    },
};
use core::fmt::Display;
use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
    time::Delta,
};
use rdma::{
    cm::{ListenHandler, Listener, Request, ServiceId},
    Cause, Device,
};
use rdma_support::{
    sysfs::Directory,
    worker::{Job, Waker},
};
use tandem_protocol::{
    channel::Admission,
    check::Verdict,
    wire::{
        hello::{Hello, Mode},
        refusal::{Reason, Refusal},
    },
};

/// The most checks that one secondary serves at once. Its channel comes on top.
const MAX_CONNECTIONS: usize = 256;
/// How long a primary has to hear of a wrong byte and hang up.
const LINGER: Delta = Delta::from_secs(2);
/// Routes, names and other listeners change without an event.
const SURVEY_PERIOD: Delta = Delta::from_secs(1);

type Queue = Arc<Mutex<KVec<Request>>>;

/// Hands requests to the worker.
struct RequestQueue(Queue, Waker);

impl ListenHandler for RequestQueue {
    fn request(&mut self, request: Request) {
        let mut queue = self.0.lock();
        // A request that is not queued is dropped, which rejects it.
        if queue.len() <= MAX_CONNECTIONS && queue.push(request, GFP_KERNEL).is_ok() {
            self.1.wake();
        }
    }
}

/// One primary's connection. Fields drop in order: its files go first.
struct Accepted {
    files: Option<Directory>,
    peer: Supervisor,
    number: u64,
    hello: Hello,
    /// When a wrong byte was reported.
    failed: Option<Time>,
}

impl Accepted {
    fn has_channel(&self) -> bool {
        self.hello.mode == Mode::Channel
    }
}

impl Display for Accepted {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        write!(
            f,
            "connection {} from {}",
            self.number,
            self.peer.view.path.dgid()
        )
    }
}

pub(crate) struct Secondary {
    shared: Arc<Shared>,
    watch: Watch,
    settings: Settings,
    listeners: KVec<(Device, Listener)>,
    /// When the ports were last looked at, if something was wrong then.
    obstructed: Option<Time>,
    requests: Queue,
    accepted: KVec<Accepted>,
    connections: Arc<Directory>,
    last_number: u64,
    /// With `connect=manual`, until `remote_info` is written.
    offer: Option<Offer>,
    /// Since when the channel has had a primary, but no connection that made progress.
    deserted: Option<Time>,
}

impl Job for Secondary {
    fn run(&mut self) -> Option<Delta> {
        let mut status = self.shared.status.lock();
        let commands = core::mem::take(&mut status.commands);
        self.settings = status.settings.clone();
        drop(status);

        if self.watch.has_news()
            || self
                .obstructed
                .is_some_and(|at| at.elapsed() >= SURVEY_PERIOD)
        {
            self.survey();
        }
        // Before the requests, so that one which replaces an ended connection finds its place free.
        let mut index = 0;
        while index < self.accepted.len() {
            match self.attend(index) {
                Some(fault) => self.dismiss(index, fault),
                None => index += 1,
            }
        }
        if commands.stop {
            self.reset_channel("0 was written to run");
        }
        if self.settings.is_manual {
            self.tend_offer(commands.stop);
        }
        if self.patience().is_some_and(|left| left <= Delta::ZERO) {
            self.reset_channel("connect_timeout_ms has passed");
        }
        while let Some(request) = self.next_request() {
            self.answer(request);
        }

        let tick = self
            .accepted
            .iter()
            .map(|accepted| accepted.peer.tick())
            .min();
        [
            tick,
            self.patience(),
            self.obstructed.map(|_| SURVEY_PERIOD),
        ]
        .into_iter()
        .flatten()
        .min()
    }
}

impl Secondary {
    pub(crate) fn new(shared: Arc<Shared>, watch: Watch, connections: Directory) -> Result<Self> {
        let settings = shared.status.lock().settings.clone();
        Ok(Self {
            shared,
            watch,
            settings,
            listeners: KVec::new(),
            obstructed: None,
            requests: Arc::pin_init(new_mutex!(KVec::new()), GFP_KERNEL)?,
            accepted: KVec::new(),
            connections: Arc::new(connections, GFP_KERNEL)?,
            last_number: 0,
            offer: None,
            deserted: None,
        })
    }

    /// How much longer the channel waits for its primary, unless it has a connection.
    fn patience(&self) -> Option<Delta> {
        let is_connected =
            |accepted: &Accepted| accepted.has_channel() && accepted.peer.is_established();
        let left = self.settings.connect_timeout()? - self.deserted?.elapsed();
        (!self.accepted.iter().any(is_connected)).then_some(left)
    }

    /// Requests wait while a dropped queue pair has yet to be destroyed, or peers could make them pile up.
    fn next_request(&self) -> Option<Request> {
        if self.shared.queue_pairs() > self.accepted.len() {
            return None;
        }
        self.requests.lock().remove(0).ok()
    }

    #[inline(never)]
    fn survey(&mut self) {
        let outcome = match self.settings.is_manual {
            true => self.make_offer().map_err(|fault| (fault, State::Waiting)),
            false => self.listen(),
        };
        match outcome {
            Ok(()) => {
                if self.obstructed.take().is_some() {
                    self.shared.status.lock().fault = None;
                }
                self.shared.set_state(State::Listening);
            }
            Err((fault, state)) => {
                self.obstructed = Some(Time::now());
                self.shared.set_fault(fault);
                self.shared.set_state(state);
            }
        }
    }

    /// Whether `local_info` has been answered, and that primary has yet to send.
    fn is_expecting(&self) -> bool {
        self.accepted
            .iter()
            .any(|accepted| !accepted.peer.is_established())
    }

    fn make_offer(&mut self) -> Result<(), Fault> {
        if !self.is_expecting() && !self.offer.as_ref().is_some_and(Offer::is_alive) {
            (self.offer, self.shared.status.lock().exchange) = (None, None);
            if self.accepted.len() >= MAX_CONNECTIONS {
                return Err(
                    Code::Rejected.because(Refusal::new(Reason::Full, MAX_CONNECTIONS as u32))
                );
            }
            let ports = self.watch.fabric.served(&self.settings)?;
            self.offer = Some(Offer::new(
                &self.shared,
                &self.settings,
                ports,
                Purpose::TheirCheck,
            )?);
        }
        Ok(())
    }

    /// Connects the offer once it is answered, and makes the next once that primary has sent.
    #[inline(never)]
    fn tend_offer(&mut self, start_afresh: bool) {
        if start_afresh {
            self.offer = None;
            self.accepted
                .retain(|accepted| accepted.peer.is_established());
        }
        let answer = self.offer.as_ref().and_then(|it| it.answer(&self.shared));
        if let Some((answer, offer)) = answer.and_then(|answer| Some((answer, self.offer.take()?)))
        {
            self.last_number += 1;
            let (hello, peer) = (answer.0.hello, offer.connect(&self.shared, answer));
            if let Err(fault) = peer.and_then(|peer| self.welcome(peer, hello)) {
                self.shared.count_fault(fault.at("remote_info"));
            }
        }
        if self.offer.is_none() && self.obstructed.is_none() {
            self.survey();
        }
    }

    /// Listens on every device that the settings allow, also while its ports are down.
    fn listen(&mut self) -> Result<(), (Fault, State)> {
        let found = self.watch.fabric.served(&self.settings);
        let ports = found.as_deref().unwrap_or_default();
        self.listeners
            .retain(|(device, _)| ports.iter().any(|port| port.device() == device));
        let mut ports = found.map_err(|fault| (fault, State::Waiting))?;
        let mut trouble = fabric::keep_passing(&mut ports, |port| {
            let listening = self.listen_on(port.device());
            listening.map_err(|fault| fault.at(port.device()))?;
            fabric::check_cm(port)
        });
        let active = fabric::keep_active(&mut ports);
        if let (Some(pkey), Ok(())) = (self.settings.path.pkey, &active) {
            let missing = fabric::keep_passing(&mut ports, |port| {
                port.membership(pkey)
                    .map(drop)
                    .map_err(|error| Fault::from(error.cause()).at(port))
            });
            trouble = trouble.or(missing.filter(|_| ports.is_empty()));
        }
        match (trouble, active) {
            (Some(fault), _) if !ports.is_empty() => Err((fault, State::Listening)),
            (Some(fault), _) | (None, Err(fault)) => Err((fault, State::Waiting)),
            (None, Ok(())) => Ok(()),
        }
    }

    fn listen_on(&mut self, device: &Device) -> Result<(), Fault> {
        if self.listeners.iter().all(|(known, _)| known != device) {
            let (port, service) = (
                self.settings.service,
                ServiceId::from_port(self.settings.service),
            );
            let request_queue = RequestQueue(self.requests.clone(), self.shared.waker.clone());
            self.listeners.push(
                (
                    device.clone(),
                    Listener::new(device, service, request_queue)?,
                ),
                GFP_KERNEL,
            )?;
            self.shared.log.step(format_args!(
                "listening on {device}, service {port} (ID {service})"
            ));
        }
        Ok(())
    }

    #[inline(never)]
    fn answer(&mut self, request: Request) {
        let from = request.path().dgid();
        let (refusal, fault) = match self.admit(&request) {
            Ok((hello, purpose)) => match self.accept(request, hello, purpose) {
                Ok(()) => return,
                Err(fault) => (None, fault),
            },
            Err(refusal) => (Some((request, refusal)), Code::Rejected.because(refusal)),
        };
        // Logged first, so that whoever sees the primary fail finds the reason here too.
        self.shared
            .count_fault(fault.at(format_args!("refused a REQ from {from}")));
        if let Some((request, refusal)) = refusal {
            // If this fails, the primary has gone or will try again.
            let _ = request.reject(&refusal.encode());
        }
    }

    fn admit(&mut self, request: &Request) -> Result<(Hello, Purpose), Refusal> {
        let path = request.path();
        self.settings.admit(path)?;
        let hello = Hello::decode(request.private_data())?;
        let has_regions = path.port().device().limits().region_size != 0;
        if matches!(hello.mode, Mode::Read | Mode::Write) && !has_regions {
            return Err(Reason::NoRegions.into());
        }
        if hello.mode != Mode::Channel {
            if self
                .accepted
                .iter()
                .filter(|accepted| !accepted.has_channel())
                .count()
                >= MAX_CONNECTIONS
            {
                return Err(Refusal::new(Reason::Full, MAX_CONNECTIONS as u32));
            }
            return Ok((hello, Purpose::TheirCheck));
        }

        let generations = self.shared.generations.clone().ok_or(Reason::NoChannel)?;
        match generations.admit(&hello) {
            Admission::Refuse(reason) => return Err(reason.into()),
            Admission::Reset => self.reset_channel("the primary restarted or was reset"),
            // The primary has given up its old connection, even if we have not noticed.
            Admission::Join => self.dismiss_channel(),
        }
        let attachment = generations.attach().map_err(|_| Reason::Resources)?;
        attachment.pair(&hello);
        self.deserted.get_or_insert_with(Time::now);
        Ok((hello, Purpose::Channel(attachment)))
    }

    #[inline(never)]
    fn accept(&mut self, request: Request, hello: Hello, purpose: Purpose) -> Result<(), Fault> {
        self.last_number += 1;
        let (number, shared, path) = (self.last_number, &*self.shared, request.path());
        let trace =
            |line: &dyn Display| shared.log.step(format_args!("connection {number}: {line}"));
        let (mode, qpn) = (hello.mode.name(), request.remote_qpn());
        trace(&format_args!(
            "REQ from {}, QP {qpn}, for {mode} on {}: {path}",
            hello.identity,
            path.port()
        ));
        let prepared = match prepare::prepare(
            shared,
            &self.settings,
            path.port(),
            Some(hello),
            purpose,
            trace,
        ) {
            Ok(prepared) => prepared,
            Err(fault) => {
                // If this fails, the primary has gone or will try again.
                let _ = request.reject(&Refusal::from(Reason::Resources).encode());
                return Err(fault);
            }
        };
        let connection = request.accept(prepared.qp, &prepared.hello.encode())?;
        trace(&"QP in RTR, then RTS; REP sent");
        let path = connection.path().clone();
        self.welcome(
            Supervisor::new(Transport::Cm(connection), &path, prepared.parts)?,
            hello,
        )
    }

    #[inline(never)]
    fn welcome(&mut self, peer: Supervisor, hello: Hello) -> Result<(), Fault> {
        let number = self.last_number;
        Ok(self.accepted.push(
            Accepted {
                files: None,
                peer,
                number,
                hello,
                failed: None,
            },
            GFP_KERNEL,
        )?)
    }

    /// Looks after one connection. If that is over, it gives the fault that ended it, if any.
    #[inline(never)]
    fn attend(&mut self, index: usize) -> Option<Option<Fault>> {
        let (accepted, shared) = (&mut self.accepted[index], &self.shared);
        loop {
            let fault = match accepted.peer.poll() {
                Event::Nothing => {
                    accepted.peer.follow(shared, |offer, path| {
                        let ends = alternate::locate_offer(offer, path)?;
                        Some(alternate::query(shared, path, self.settings.path, ends))
                    });
                    return None;
                }
                Event::Migrated(path) => {
                    shared.log.outcome(format_args!(
                        "connection {}: migrated to {}: {path}",
                        accepted.number,
                        path.port()
                    ));
                    continue;
                }
                Event::Established(_) => {
                    shared.log.step(format_args!(
                        "connection {}: {} received: connected",
                        accepted.number,
                        if accepted.peer.is_manual() {
                            "first frame"
                        } else {
                            "RTU"
                        }
                    ));
                    let view = &accepted.peer.view;
                    match shared
                        .connected(view)
                        .and_then(|()| sysfs::connection(&self.connections, accepted.number, view))
                    {
                        Ok(files) => {
                            accepted.files = Some(files);
                            accepted.peer.count_channel_connection(shared);
                            continue;
                        }
                        Err(errno) => errno.into(),
                    }
                }
                Event::Verdict(verdict) => {
                    if accepted.failed.is_none() {
                        accepted.failed = Some(Time::now());
                        shared.count_fault(Ending::Verdict(verdict).fault()?.at(&accepted));
                    }
                    return accepted
                        .failed
                        .filter(|at| at.elapsed() >= LINGER)
                        .map(|_| None);
                }
                _ if accepted.failed.is_some() => return Some(None),
                // Without the CM, a primary cannot say that it is leaving.
                _ if accepted.peer.is_manual()
                    && accepted.peer.verdict() == Some(Verdict::Pass) =>
                {
                    return Some(None)
                }
                Event::Ended(ending) => {
                    return Some(match (accepted.peer.verdict(), ending) {
                        (Some(verdict @ Verdict::Corrupt(..)), _) => {
                            Ending::Verdict(verdict).fault()
                        }
                        // A primary may leave at any time.
                        (_, Ending::Closed(error)) if error.cause() == Cause::Disconnected => None,
                        _ => ending.fault(),
                    });
                }
                Event::Lost(fault) => fault,
            };
            return Some(Some(fault));
        }
    }

    fn dismiss(&mut self, index: usize, fault: Option<Fault>) {
        let Ok(accepted) = self.accepted.remove(index) else {
            return;
        };
        let view = accepted.peer.view.clone();
        // After a migration, the DREQ that follows a check can be lost.
        let has_passed = accepted.peer.verdict() == Some(Verdict::Pass);
        match fault.filter(|fault| !(has_passed && fault.code == Code::PeerTimeout)) {
            Some(fault) => self
                .shared
                .count_fault(accepted.peer.explain(fault).at(&accepted)),
            None => {
                let messages = view.meter.read().get(Counter::RxMessages);
                self.shared
                    .log
                    .step(format_args!("{accepted}: closed after {messages} messages"));
            }
        }
        if accepted.peer.has_progressed() {
            self.deserted = Some(Time::now());
        } else if accepted.has_channel() {
            self.deserted.get_or_insert_with(Time::now);
        }
        drop(accepted);
        self.shared.disconnected(&view);
    }

    fn dismiss_channel(&mut self) {
        if let Some(index) = self.accepted.iter().position(Accepted::has_channel) {
            self.dismiss(index, None);
        }
    }

    fn reset_channel(&mut self, why: &str) {
        self.dismiss_channel();
        self.shared.reset_channel(why);
        self.deserted = None;
    }
}

impl Drop for Secondary {
    /// Waits, so that another endpoint can take the service at once.
    fn drop(&mut self) {
        self.listeners
            .drain_all()
            .for_each(|(_, listener)| listener.close());
    }
}
