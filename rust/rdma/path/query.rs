// SPDX-License-Identifier: GPL-2.0

//! The steps from an address to a path: a neighbour look-up, an SA query, or one and then the other.

use super::{
    ip,
    route::{route, Route},
    sa, Path, PathOptions, Record,
};
use crate::{
    device::{GidEntry, LinkLayer, Port},
    runtime::{
        check_may_sleep, code_of, Cause, CauseResult, During, Gate, Handle, Object, Phrase, Result,
        Scope, ServiceLevel,
    },
};
use kernel::{
    prelude::*,
    sync::{Arc, CondVar},
};
use rdma_address::{Address, Gid, Lid, PKey};
use rdma_support::{lock::SpinLockBh, new_shared};
use rdma_sys as sys;

const STEP: Phrase = phrase!("resolving the path");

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

/// What the subnet administrator is being asked. It refuses without a reason, so more questions follow.
#[derive(Clone, Copy)]
enum Stage {
    Path,
    /// Whether another partition has a path.
    AnyPartition,
    /// Whether there is an administrator at all.
    Manager,
}

/// A [`Path`] being resolved. Dropping it cancels that.
pub struct PathQuery {
    pending: Handle<Pending>,
    port: Port,
    peer: Address,
    options: PathOptions,
    stage: Stage,
    /// What the subnet administrator was first asked.
    question: Option<sa::Question>,
    outcome: Option<CauseResult<Path>>,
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
        let mut query = Self {
            pending: Scope::adopt_calling(port.device().scope(), pending, code_of::<F>())
                .during(STEP)?,
            port: port.clone(),
            peer,
            options,
            stage: Stage::Path,
            question: None,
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

    /// The port's addresses that the options allow.
    fn sources(&self, gate: &Gate<'_>) -> CauseResult<KVec<GidEntry>> {
        let mut gids = self.port.gids_in(gate)?;
        gids.retain(|own| self.options.netdev.is_none_or(|netdev| netdev.has_gid(own)));
        Ok(gids)
    }

    fn first_step(&mut self) -> CauseResult {
        let port = &self.port.clone();
        let gate = port.device().enter()?;
        if let Some(obstacle) = port.status_in(&gate)?.obstacle {
            return Err(obstacle);
        }
        let gids = self.sources(&gate)?;
        let route = route(port, &gids, self.peer).map_or_else(|| self.forced_route(&gids), Ok)?;
        let route = match (route, self.options.netdev) {
            // All IPoIB interfaces of a port have the same GIDs.
            (Route::Interface(_), Some(netdev)) => Route::Interface(netdev.ifindex),
            _ => route,
        };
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
    fn forced_route(&self, gids: &[GidEntry]) -> CauseResult<Route> {
        let Address::Gid(peer) = self.peer else {
            return Err(mismatch!(
                "a RoCE port reaches IP addresses, not LIDs or GUIDs"
            ));
        };
        match self.port.link_layer() {
            LinkLayer::InfiniBand if peer.ip().is_ipv4() => (self.options.netdev)
                .map(|netdev| Route::Interface(netdev.ifindex))
                .ok_or(Cause::NoPath(self.peer)),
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

    fn pkey(&self, gate: &Gate<'_>, of_interface: Option<PKey>) -> CauseResult<PKey> {
        let of_netdev = self.options.netdev.and_then(|netdev| netdev.pkey());
        if (self.options.pkey.zip(of_netdev)).is_some_and(|(a, b)| !a.is_same_partition(b)) {
            return Err(mismatch!(
                "the P_Key and the netdev name different partitions"
            ));
        }
        let pkey = self.options.pkey.or(of_netdev).or(of_interface);
        let pkey = pkey.or_else(|| self.port.pkeys_in(gate).next());
        let pkey = pkey.unwrap_or(PKey::DEFAULT);
        self.port.pkey_index(gate, pkey)?;
        Ok(pkey)
    }

    fn ask_sa(
        &mut self,
        gate: &Gate<'_>,
        gids: &[GidEntry],
        peer: Address,
        pkey: Option<PKey>,
    ) -> CauseResult {
        let question = sa::Question {
            source: gids.first().ok_or(Cause::NoSourceAddress(self.peer))?.gid,
            peer,
            pkey: Some(self.pkey(gate, pkey)?),
            service_level: self.options.service_level,
        };
        self.question = Some(question);
        sa::ask(gate, &self.port, question, self.pending.mailbox.clone())
    }

    /// Finds out why the first question was refused, from the `answer` to the latest. `Ok` means that
    /// another is under way.
    fn diagnose(
        &mut self,
        gate: &Gate<'_>,
        manager: Option<Lid>,
        answer: kernel::error::Result<Record>,
    ) -> CauseResult {
        let (first, peer) = (self.question.ok_or(Cause::Revoked)?, self.peer);
        // Our entry says which kind of member we are, whichever was asked for.
        let own = |pkey| self.port.membership_in(gate, pkey).unwrap_or(pkey);
        let pkey = own(first.pkey.unwrap_or(PKey::DEFAULT));
        let mut next = sa::Question {
            pkey: None,
            service_level: None,
            ..first
        };
        self.stage = match (self.stage, answer) {
            (Stage::Path, Err(sa::REFUSED)) => Stage::AnyPartition,
            (Stage::AnyPartition, Ok(record)) if !record.pkey.is_same_partition(pkey) => {
                // With a service level in the question, that may be all that was wrong.
                return Err(match first.service_level {
                    Some(_) => Cause::NoPath(peer),
                    None => Cause::Partition {
                        peer,
                        pkey,
                        usable: Some(own(record.pkey)),
                    },
                });
            }
            (Stage::AnyPartition, Err(sa::REFUSED)) => {
                // Every port has a path to its subnet manager.
                next.peer = Address::Lid(manager.ok_or(Cause::NoSubnetManager)?);
                Stage::Manager
            }
            (Stage::Manager, Ok(_)) if !pkey.is_full_member() => {
                return Err(Cause::Partition {
                    peer,
                    pkey,
                    usable: None,
                });
            }
            (_, Ok(_)) => return Err(Cause::NoPath(peer)),
            (_, Err(errno)) => return Err(sa::explain(errno)),
        };
        sa::ask(gate, &self.port, next, self.pending.mailbox.clone())
    }

    fn next_step(&mut self, answer: Answer) -> CauseResult<Option<Path>> {
        let port = &self.port.clone();
        let gate = port.device().enter()?;
        let status = port.status_in(&gate)?;
        if let Some(obstacle) = status.obstacle {
            return Err(obstacle);
        }
        let mut gids = self.sources(&gate)?;
        let mut record = match (answer, self.peer) {
            (Answer::Record(Ok(record)), _) if matches!(self.stage, Stage::Path) => record,
            (Answer::Record(answer), _) => {
                return self.diagnose(&gate, status.sm_lid, answer).map(|()| None);
            }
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
        let path = Path::bind(port, &gids, record)?;
        path.fitted_to_route(&gate).map(Some)
    }
}
