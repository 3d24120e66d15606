// SPDX-License-Identifier: GPL-2.0

//! The steps from an address to a path: a neighbour look-up, an SA query, or both in that order.

use super::{
    ip,
    mailbox::{Answer, Mailbox},
    route::{resolver_for, Resolver},
    sa, Path, PathOptions, Record,
};
use crate::{
    device::{GidEntry, LinkLayer, Port},
    runtime::{
        check_may_sleep, code_of, Cause, CauseResult, During, Gate, Handle, Object, Phrase, Result,
        Scope,
    },
};
use kernel::{prelude::*, sync::Arc};
use rdma_address::{Address, Lid, PKey};
use rdma_sys as sys;

const STEP: Phrase = phrase!("resolving the path");

/// The packet lifetime that `rdma_cm` assumes on RoCE: 4.096 µs × 2^16, about a quarter of a
/// second.
const ROCE_PACKET_LIFE_TIME: u8 = 16;

/// Never 0, which means "no label": a bond would then not hash the flow, and mlx5 would send all CM
/// messages from one UDP port.
fn random_flow_label() -> u32 {
    (rdma_support::random::next_u64() as u32 & sys::IB_GRH_FLOWLABEL_MASK).max(1)
}

/// The part of a [`PathQuery`] that its scope owns.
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
        self.mailbox.close();
    }
}

/// Which SA query is in progress. The SA gives no reason for a rejection, so the later stages send
/// further queries to find the reason.
#[derive(Clone, Copy)]
enum Stage {
    /// The path that the caller wants.
    Path,
    /// Whether another partition has a path.
    AnyPartition,
    /// The path to the subnet manager, which shows whether an SA is running at all.
    Manager,
}

/// A [`Path`] that is being resolved in the background. Dropping the query cancels it.
///
/// # Examples
///
/// Drive a query from a work item:
///
/// ```
/// use kernel::prelude::*;
/// use rdma::{work::Scheduler, Address, PathOptions, PathQuery, Port};
///
/// fn start(port: &Port, peer: Address, work: Scheduler) -> rdma::Result<PathQuery> {
///     PathQuery::start(port, peer, PathOptions::default(), move || work.schedule())
/// }
///
/// /// Called by the work item.
/// fn advance(query: &mut PathQuery) {
///     match query.poll() {
///         None => {}
///         Some(Ok(path)) => pr_info!("resolved {}\n", path),
///         Some(Err(error)) => pr_err!("{}\n", error),
///     }
/// }
/// ```
pub struct PathQuery {
    pending: Handle<Pending>,
    port: Port,
    peer: Address,
    options: PathOptions,
    stage: Stage,
    /// The SA query for the path that the caller wants.
    first_query: Option<sa::Query>,
    result: Option<CauseResult<Path>>,
}

impl PathQuery {
    /// Starts to resolve a path. It may sleep, but does not wait for the fabric.
    ///
    /// `notify` is called in atomic context whenever [`Self::poll`] should be called.
    ///
    /// # Errors
    ///
    /// Those errors of [`Path::resolve`] that need no answer from the fabric, such as
    /// [`Cause::LinkDown`], [`Cause::MissingPKey`] or a missing route ([`Cause::NoPath`]).
    /// [`Self::poll`] returns the others.
    pub fn start<F: Fn() + Send + 'static>(
        port: &Port,
        peer: Address,
        options: PathOptions,
        notify: F,
    ) -> Result<Self> {
        check_may_sleep().during(STEP)?;
        let notify: KBox<dyn Fn() + Send> = KBox::new(notify, GFP_KERNEL).during(STEP)?;
        let pending = Pending {
            mailbox: Mailbox::new(notify).during(STEP)?,
            lookup: ip::Lookup::new(),
        };
        let mut query = Self {
            pending: Scope::adopt_calling(port.device().scope(), pending, code_of::<F>())
                .during(STEP)?,
            port: port.clone(),
            peer,
            options,
            stage: Stage::Path,
            first_query: None,
            result: None,
        };
        query.first_step().during(STEP)?;
        Ok(query)
    }

    /// Advances the query. Returns `None` while it is in progress, and the result from then on. It
    /// may sleep, but does not wait for the fabric.
    ///
    /// # Errors
    ///
    /// The same as [`Path::resolve`]. After [`Cause::AtomicContext`] the query is still in
    /// progress.
    pub fn poll(&mut self) -> Option<Result<Path>> {
        if let Err(error) = check_may_sleep().during(STEP) {
            return Some(Err(error));
        }
        if self.result.is_none() {
            let answer = self.pending.mailbox.take()?;
            self.result = self.next_step(answer).transpose();
        }
        self.result.clone().map(|result| result.during(STEP))
    }

    pub(super) fn wait(mut self) -> Result<Path> {
        loop {
            if let Some(result) = self.poll() {
                return result;
            }
            self.pending.mailbox.wait();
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
        let resolver = resolver_for(port, &gids, self.peer);
        let resolver = resolver.map_or_else(|| self.fallback_resolver(&gids), Ok)?;
        let resolver = match (resolver, self.options.netdev) {
            // All IPoIB interfaces of a port have the same GIDs.
            (Resolver::Ip(_), Some(netdev)) => Resolver::Ip(netdev.ifindex),
            (_, Some(netdev)) if self.options.is_ip => Resolver::Ip(netdev.ifindex),
            _ => resolver,
        };
        match (resolver, self.peer) {
            (Resolver::Ip(ifindex), Address::Gid(peer)) => {
                self.pkey(&gate, None)?;
                let source = ip::source_towards(peer, ifindex);
                // SAFETY: This is the only call. The look-up and the mailbox stay in place until
                // the scope releases `pending`, which cancels the look-up. It cannot be released
                // during this call, because we hold its handle and the gate.
                unsafe {
                    self.pending
                        .lookup
                        .start(source, peer, ifindex, &self.pending.mailbox)
                }
            }
            _ => self.query_sa(&gate, &gids, self.peer, None),
        }
    }

    /// For a port that does not lead to the peer. The caller chose the port, so it is tried anyway.
    fn fallback_resolver(&self, gids: &[GidEntry]) -> CauseResult<Resolver> {
        let Address::Gid(peer) = self.peer else {
            return Err(mismatch!(
                "a RoCE port reaches IP addresses, not LIDs or GUIDs"
            ));
        };
        match self.port.link_layer() {
            LinkLayer::InfiniBand if peer.ip().is_ipv4() => (self.options.netdev)
                .map(|netdev| Resolver::Ip(netdev.ifindex))
                .ok_or(Cause::NoPath(self.peer)),
            LinkLayer::InfiniBand => Ok(Resolver::Sa),
            LinkLayer::Iwarp => Err(mismatch!("an iWARP port has no paths; use rdma::cma")),
            LinkLayer::RoceV2 => {
                let own = gids
                    .iter()
                    .find(|own| own.gid.ip().is_ipv4() == peer.ip().is_ipv4());
                own.map(|own| Resolver::Ip(own.ifindex))
                    .ok_or(Cause::NoSourceAddress(self.peer))
            }
        }
    }

    /// Chooses the partition, and checks that the port is a member.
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

    fn query_sa(
        &mut self,
        gate: &Gate<'_>,
        gids: &[GidEntry],
        peer: Address,
        pkey: Option<PKey>,
    ) -> CauseResult {
        let query = sa::Query {
            source: gids.first().ok_or(Cause::NoSourceAddress(self.peer))?.gid,
            peer,
            pkey: Some(self.pkey(gate, pkey)?),
            service_level: self.options.service_level,
            service: self.options.service,
            // As `rdma_cm` does, so that a QoS policy treats both alike.
            qos_class: Some(self.options.traffic_class.unwrap_or(0)),
        };
        self.first_query = Some(query);
        sa::send(gate, &self.port, query, self.pending.mailbox.clone())
    }

    /// Works out why the SA rejected the first query, given the `answer` to the latest query.
    /// Returns `Ok` if it has sent another query, and otherwise the reason.
    fn diagnose(
        &mut self,
        gate: &Gate<'_>,
        manager: Option<Lid>,
        answer: kernel::error::Result<Record>,
    ) -> CauseResult {
        let (first, peer) = (self.first_query.ok_or(Cause::Revoked)?, self.peer);
        // Report the port's own membership, even if the caller asked for the other kind.
        let own = |pkey| self.port.membership_in(gate, pkey).unwrap_or(pkey);
        let pkey = own(first.pkey.unwrap_or(PKey::DEFAULT));
        let mut next = sa::Query {
            pkey: None,
            service_level: None,
            service: None,
            qos_class: None,
            ..first
        };
        self.stage = match (self.stage, answer) {
            (Stage::Path, Err(sa::REJECTED)) => Stage::AnyPartition,
            (Stage::AnyPartition, Ok(record)) if !record.pkey.is_same_partition(pkey) => {
                // If the first query named a service level, that may have been the only problem.
                return Err(match first.service_level {
                    Some(_) => Cause::NoPath(peer),
                    None => Cause::Partition {
                        peer,
                        pkey,
                        usable: Some(own(record.pkey)),
                    },
                });
            }
            (Stage::AnyPartition, Err(sa::REJECTED)) => {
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
            (_, Err(errno)) => return Err(sa::cause_of(errno)),
        };
        sa::send(gate, &self.port, next, self.pending.mailbox.clone())
    }

    /// Returns the path, or `None` if another query has been sent.
    fn next_step(&mut self, answer: Answer) -> CauseResult<Option<Path>> {
        let port = &self.port.clone();
        let gate = port.device().enter()?;
        let status = port.status_in(&gate)?;
        if let Some(obstacle) = status.obstacle {
            return Err(obstacle);
        }
        let mut gids = self.sources(&gate)?;
        let mut record = match (answer, self.peer) {
            (Answer::Record(Ok(record)), _) if matches!(self.stage, Stage::Path) => {
                self.first_query.ok_or(Cause::Revoked)?.check(&record)?;
                record
            }
            (Answer::Record(answer), _) => {
                return self.diagnose(&gate, status.sm_lid, answer).map(|()| None);
            }
            (Answer::Neighbour(neighbour), Address::Gid(peer)) => {
                let (source, next_hop) = neighbour.map_err(|errno| ip::cause_of(errno, peer))?;
                if let Some(ipoib) = next_hop.ipoib {
                    self.query_sa(&gate, &gids, Address::Gid(ipoib.peer), ipoib.pkey)?;
                    return Ok(None);
                }
                gids.retain(|own| (own.gid, own.ifindex) == (source, next_hop.ifindex));
                if gids.is_empty() {
                    return Err(Cause::NoSourceAddress(self.peer));
                }
                let tos = self.options.traffic_class.unwrap_or(0);
                let service_level = (self.options.service_level)
                    .unwrap_or_else(|| ip::service_level(next_hop.ifindex, tos));
                Record {
                    sgid: source,
                    dgid: peer,
                    slid: 0,
                    dlid: 0,
                    dmac: next_hop.dmac,
                    pkey: self.pkey(&gate, None)?,
                    mtu: status.mtu,
                    service_level,
                    traffic_class: 0,
                    flow_label: random_flow_label(),
                    hop_limit: next_hop.hop_limit,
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
        if status.needs_grh || self.options.grh {
            record.hop_limit = record.hop_limit.max(1);
        }
        let path = Path::bind(port, &gids, record)?;
        path.fitted_to_route(&gate).map(Some)
    }
}
