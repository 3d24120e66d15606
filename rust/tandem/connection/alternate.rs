// SPDX-License-Identifier: GPL-2.0

//! Keeping a connection armed with an alternate path.
//!
//! A migration uses the alternate up, and Linux cannot send LAP. So the primary resolves and loads a
//! new one, and names it in a frame until the secondary has done likewise and the adapters have armed.

use crate::{
    config::{Route, Settings},
    connection::{session::Session, stats::Time},
    endpoint::status::Shared,
    fabric::{
        candidate::{self, Candidate},
        fault::{Code, Fault},
        Fabric,
    },
};
use core::fmt::Display;
use kernel::{prelude::*, time::Delta};
use rdma::{
    qp::{Migration, QueuePair},
    Address, Gid, LinkLayer, Path, PathOptions, PathQuery, Port, RejectReason,
};
use tandem_protocol::flow::Alternate;

const RETRY_PAUSE: Delta = Delta::from_millis(500);
/// The secondary needs one path query to load what it is offered.
const ARMING_TIME: Delta = Delta::from_secs(5);

/// Starts to resolve the alternate of `path`, from `port` to `peer`.
pub(crate) fn query(
    shared: &Shared,
    path: &Path,
    mut options: PathOptions,
    (port, peer): (Port, Address),
) -> Result<PathQuery, Fault> {
    options.pkey = Some(path.pkey());
    let waker = shared.waker.clone();
    PathQuery::start(&port, peer, options, move || waker.wake())
        .map_err(|error| Fault::from(error).at(&port))
}

fn cannot_migrate(why: impl Display) -> Fault {
    Code::NoPath.because(format_args!(
        "{why}, so only a channel fails over, by reconnecting"
    ))
}

/// Whether a REJ for `reason` is about the alternate path alone.
pub(crate) fn is_refusal(reason: RejectReason) -> bool {
    let about_address =
        RejectReason::INVALID_ALT_GID.code()..=RejectReason::INVALID_ALT_PACKET_RATE.code();
    about_address.contains(&reason.code()) || reason == RejectReason::INVALID_ALT_FLOW_LABEL
}

/// Why a connection has no alternate path after such a REJ.
pub(crate) fn refused(reason: RejectReason) -> Fault {
    cannot_migrate(format_args!(
        "the peer refused it with REJ {reason}; a QP cannot migrate to another adapter"
    ))
}

/// The candidate of the primary's `route` whose `turn` it is, if a connection on `path` can migrate
/// to it.
pub(crate) fn locate(
    fabric: &Fabric,
    settings: &Settings,
    route: Route,
    path: &Path,
    turn: usize,
) -> Result<Candidate, Fault> {
    if path.port().link_layer() != LinkLayer::InfiniBand {
        return Err(cannot_migrate("RoCE has no automatic path migration"));
    }
    let candidates = candidate::of_route(fabric, settings, route, |ports| {
        ports.retain(|port| port.device() == path.port().device());
        if ports.len() > 1 {
            ports.retain(|port| port != path.port());
        }
        if ports.is_empty() {
            return Err(cannot_migrate("a QP cannot migrate to another adapter"));
        }
        Ok(())
    })?;
    let index = turn.checked_rem(candidates.len()).ok_or(ENODEV)?;
    Ok(candidates[index].clone())
}

/// Where the primary's `offer` starts and ends, from the secondary's side.
pub(crate) fn locate_offer([theirs, ours]: Alternate, path: &Path) -> Option<(Port, Address)> {
    // It was sent before a migration to that very path.
    if (path.dgid().0, path.source().gid.0) == (theirs, ours) {
        return None;
    }
    let is_named = |port: &Port| {
        port.link_layer() == LinkLayer::InfiniBand
            && port
                .gids()
                .is_ok_and(|gids| gids.iter().any(|own| own.gid.0 == ours))
    };
    Some((
        path.port().device().ports().find(is_named)?,
        Address::Gid(Gid(theirs)),
    ))
}

/// One connection's progress towards being armed.
#[derive(Default)]
pub(crate) struct Spare {
    /// On the heap, since every connection would otherwise carry room for it over the stack.
    query: Option<KBox<PathQuery>>,
    tried: Option<Time>,
    turn: usize,
    /// Since when a loaded path has waited for the peer.
    loaded: Option<Time>,
    armed: bool,
    /// The obstacle that was last logged, and whether a path was loaded then.
    obstacle: Option<(Code, bool)>,
}

impl Spare {
    /// After a migration, there is nothing to arm.
    pub(crate) fn spent(&mut self) {
        *self = Self::default();
    }

    pub(crate) fn is_armed(&self) -> bool {
        self.armed
    }

    /// Logs why there is no alternate path, unless that is known.
    fn report(&mut self, shared: &Shared, fault: Fault) {
        let obstacle = (fault.code, self.loaded.is_some());
        if self.obstacle.replace(obstacle) != Some(obstacle) {
            shared
                .log
                .step(format_args!("no alternate path: {}", fault.text));
        }
    }

    /// Takes the next step. `find` starts a query for the alternate of a path, if there is one to try,
    /// and is told how often it has been called.
    /// The result is a path that is loaded, but not yet armed.
    pub(crate) fn advance(
        &mut self,
        shared: &Shared,
        qp: &QueuePair<Session>,
        find: impl FnOnce(&Path, usize) -> Option<Result<PathQuery, Fault>>,
    ) -> Option<Path> {
        let path = qp.path().ok()?;
        if let Some(alternate) = path.alternate() {
            self.armed = qp
                .attributes()
                .is_ok_and(|now| now.migration == Migration::Armed);
            if self.armed {
                shared.log.step(format_args!(
                    "armed to migrate to {}: {alternate}",
                    alternate.port()
                ));
            } else if self.loaded.get_or_insert_with(Time::now).elapsed() >= ARMING_TIME {
                let why = "the peer has not loaded it; its port may be on another adapter";
                self.report(shared, cannot_migrate(why));
            }
            return (!self.armed).then_some(alternate);
        }
        let outcome = match self.query.as_mut() {
            Some(query) => {
                let found = query.poll()?;
                self.query = None;
                found
                    .and_then(|found| qp.load_alternate(&found).map(|()| Some(found)))
                    .map_err(Fault::from)
            }
            None if self.tried.is_some_and(|at| at.elapsed() < RETRY_PAUSE) => return None,
            None => {
                let started = find(&path, self.turn)?;
                (self.tried, self.turn) = (Some(Time::now()), self.turn.wrapping_add(1));
                let boxed = started.and_then(|query| Ok(KBox::new(query, GFP_KERNEL)?));
                boxed.map(|query| self.query = Some(query)).map(|()| None)
            }
        };
        outcome.map_err(|fault| self.report(shared, fault)).ok()?
    }
}
