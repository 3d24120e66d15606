// SPDX-License-Identifier: GPL-2.0

//! The steps from an address to a path: a neighbour look-up, an SA query, or one and then the other.

use super::{ip, route, sa, Path, PathOptions, Record, Route};
use crate::{
    error::{During, Outcome},
    library::check_may_sleep,
    scope::{code_of, Gate, Handle, Object, Scope},
    Address, Cause, Gid, GidEntry, LinkLayer, PKey, Port, Result, ServiceLevel,
};
use kernel::{
    prelude::*,
    sync::{Arc, CondVar},
};
use rdma_support::{lock::SpinLockBh, new_shared};
use rdma_sys as sys;

const STEP: &str = "resolving the path";

/// What `rdma_cm` assumes on RoCE: about a quarter of a second.
const ROCE_PACKET_LIFE_TIME: u8 = 16;

pub(super) enum Answer {
    /// Our source address, and the way to the neighbour.
    Neighbour(kernel::error::Result<(Gid, ip::Link)>),
    Record(kernel::error::Result<Record>),
    Revoked,
}

struct Letters {
    answer: Option<Answer>,
    /// `None` once the query is released.
    notify: Option<KBox<dyn Fn() + Send>>,
}

/// Where the core's callbacks leave their answers.
#[pin_data]
pub(super) struct Mailbox {
    #[pin]
    letters: SpinLockBh<Letters>,
    #[pin]
    delivered: CondVar,
}

impl Mailbox {
    pub(super) fn deliver(&self, answer: Answer) {
        let letters = &mut *self.letters.lock();
        if let Some(notify) = &letters.notify {
            letters.answer = Some(answer);
            notify();
            self.delivered.notify_all();
        }
    }
}

#[pin_data]
struct Pending {
    mailbox: Arc<Mailbox>,
    #[pin]
    lookup: ip::Lookup,
}

impl Object for Pending {
    unsafe fn release(&self, revoked: bool) {
        self.lookup.cancel();
        if revoked {
            self.mailbox.deliver(Answer::Revoked);
        }
        let notify = self.mailbox.letters.lock().notify.take();
        drop(notify);
    }
}

/// A [`Path`] being resolved. Dropping it cancels that.
pub struct PathQuery {
    pending: Handle<Pending>,
    port: Port,
    peer: Address,
    options: PathOptions,
    /// The query was refused, and another is finding out whether an administrator did that.
    refused: bool,
    outcome: Option<Outcome<Path>>,
}

impl PathQuery {
    /// Starts to resolve. `notify` is called, in atomic context, whenever [`Self::poll`] has
    /// something to do. It sleeps, but does not wait for the fabric.
    pub fn start<F: Fn() + Send + 'static>(
        port: &Port,
        peer: Address,
        options: PathOptions,
        notify: F,
    ) -> Result<Self> {
        check_may_sleep().during(STEP)?;
        let letters = Letters {
            answer: None,
            notify: Some(KBox::new(notify, GFP_KERNEL).during(STEP)?),
        };
        let mailbox = pin_init!(Mailbox {
            letters <- new_shared!(SpinLockBh(letters), "rdma::PathQuery"),
            delivered <- new_shared!(CondVar(), "rdma::PathQuery::delivered"),
        });
        let pending = Pending {
            mailbox: Arc::pin_init(mailbox, GFP_KERNEL).during(STEP)?,
            lookup: ip::Lookup::new(),
        };
        let query = Self {
            pending: Scope::adopt_calling(port.device().scope(), pending, code_of::<F>())
                .during(STEP)?,
            port: port.clone(),
            peer,
            options,
            refused: false,
            outcome: None,
        };
        query.first_step().during(STEP)?;
        Ok(query)
    }

    /// Takes the next step, and gives the result once there is one. It sleeps, but does not wait.
    pub fn poll(&mut self) -> Option<Result<Path>> {
        if let Err(error) = check_may_sleep().during(STEP) {
            return Some(Err(error));
        }
        if self.outcome.is_none() {
            let answer = self.pending.mailbox.letters.lock().answer.take()?;
            self.outcome = self.next_step(answer).transpose();
        }
        self.outcome.clone().map(|outcome| outcome.during(STEP))
    }

    pub(super) fn wait(mut self) -> Result<Path> {
        loop {
            if let Some(result) = self.poll() {
                return result;
            }
            let mailbox = &self.pending.mailbox;
            let mut letters = mailbox.letters.lock();
            if letters.answer.is_none() {
                mailbox.delivered.wait(&mut letters);
            }
        }
    }

    fn first_step(&self) -> Outcome {
        let (port, gate) = (&self.port, self.port.device().enter()?);
        if let Some(obstacle) = port.status_in(&gate)?.obstacle {
            return Err(obstacle);
        }
        let gids = port.gids_in(&gate)?;
        let route = route(port, &gids, self.peer).map_or_else(|| self.forced_route(&gids), Ok)?;
        match (route, self.peer) {
            (Route::Interface(ifindex), Address::Gid(peer)) => {
                self.pkey(&gate, None)?;
                // SAFETY: This is the only call. Both are pinned in the scope, whose release of
                // `pending` cancels the look-up, and cannot happen while we hold the gate.
                unsafe {
                    self.pending
                        .lookup
                        .start(peer, ifindex, &self.pending.mailbox)
                }
            }
            _ => self.ask_sa(&gate, &gids, self.peer, None),
        }
    }

    /// The caller chose this port, so try it although the routing table prefers another.
    fn forced_route(&self, gids: &[GidEntry]) -> Outcome<Route> {
        let Address::Gid(peer) = self.peer else {
            return Err(Cause::Mismatch(
                "a RoCE port reaches IP addresses, not LIDs or GUIDs",
            ));
        };
        match self.port.link_layer() {
            LinkLayer::InfiniBand if peer.ip().is_ipv4() => Err(Cause::NoPath(self.peer)),
            LinkLayer::InfiniBand => Ok(Route::Subnet),
            LinkLayer::RoceV2 => {
                let own = gids
                    .iter()
                    .find(|own| own.gid.ip().is_ipv4() == peer.ip().is_ipv4());
                own.map(|own| Route::Interface(own.ifindex))
                    .ok_or(Cause::NoSourceAddress(self.peer))
            }
        }
    }

    fn pkey(&self, gate: &Gate<'_>, of_interface: Option<PKey>) -> Outcome<PKey> {
        let pkey = self
            .options
            .pkey
            .or(of_interface)
            .or_else(|| self.port.pkeys_in(gate).next());
        let pkey = pkey.unwrap_or(PKey::DEFAULT);
        self.port.pkey_index(gate, pkey)?;
        Ok(pkey)
    }

    fn ask_sa(
        &self,
        gate: &Gate<'_>,
        gids: &[GidEntry],
        peer: Address,
        pkey: Option<PKey>,
    ) -> Outcome {
        let question = sa::Question {
            source: gids.first().ok_or(Cause::NoSourceAddress(self.peer))?.gid,
            peer,
            pkey: Some(self.pkey(gate, pkey)?),
            service_level: self.options.service_level,
        };
        sa::ask(gate, &self.port, question, self.pending.mailbox.clone())
    }

    fn next_step(&mut self, answer: Answer) -> Outcome<Option<Path>> {
        let (port, gate) = (&self.port, self.port.device().enter()?);
        let status = port.status_in(&gate)?;
        if let Some(obstacle) = status.obstacle {
            return Err(obstacle);
        }
        let mut gids = port.gids_in(&gate)?;
        let mut record = match (answer, self.peer) {
            (Answer::Record(Ok(_)), peer) if self.refused => return Err(Cause::NoPath(peer)),
            (Answer::Record(Err(sa::REFUSED)), peer) if !self.refused => {
                self.refused = true;
                // Every port has a path to its subnet manager.
                let question = sa::Question {
                    source: gids.first().ok_or(Cause::NoSourceAddress(peer))?.gid,
                    peer: Address::Lid(status.sm_lid.ok_or(Cause::NoSubnetManager)?),
                    pkey: None,
                    service_level: None,
                };
                return sa::ask(&gate, port, question, self.pending.mailbox.clone()).map(|()| None);
            }
            (Answer::Record(record), _) => record.map_err(sa::explain)?,
            (Answer::Neighbour(neighbour), Address::Gid(peer)) => {
                let (source, link) = neighbour.map_err(|errno| ip::explain(errno, peer))?;
                if let Some(ipoib) = link.ipoib {
                    self.ask_sa(&gate, &gids, Address::Gid(ipoib.peer), ipoib.pkey)?;
                    return Ok(None);
                }
                gids.retain(|own| (own.gid, own.ifindex) == (source, link.ifindex));
                if gids.is_empty() {
                    return Err(Cause::NoSourceAddress(self.peer));
                }
                Record {
                    sgid: source,
                    dgid: peer,
                    slid: 0,
                    dlid: 0,
                    dmac: link.dmac,
                    pkey: self.pkey(&gate, None)?,
                    mtu: status.mtu,
                    service_level: self
                        .options
                        .service_level
                        .unwrap_or(ServiceLevel::masked(0)),
                    traffic_class: 0,
                    flow_label: 0,
                    hop_limit: link.hop_limit,
                    rate: 0,
                    packet_life_time: ROCE_PACKET_LIFE_TIME,
                }
            }
            (Answer::Revoked | Answer::Neighbour(_), _) => return Err(Cause::Revoked),
        };
        record.mtu = record
            .mtu
            .min(status.mtu)
            .min(self.options.max_mtu.unwrap_or(status.mtu));
        record.traffic_class = self.options.traffic_class.unwrap_or(record.traffic_class);
        // SAFETY: The gate keeps the device, and a `Port`'s number is valid.
        if unsafe { sys::rdma_is_grh_required(gate.device(), port.number()) } {
            record.hop_limit = record.hop_limit.max(1);
        }
        Path::bind(port, &gids, record).map(Some)
    }
}
