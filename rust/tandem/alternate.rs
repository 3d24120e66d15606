// SPDX-License-Identifier: GPL-2.0

//! Keeping a connection armed with an alternate path.
//!
//! A migration uses the alternate up, and Linux cannot send LAP. So the primary resolves and loads a
//! new one, and names it in a frame until the secondary has done likewise and the adapters have armed.

use crate::{
    fabric::{self, Fabric},
    fault::{Code, Fault},
    session::Session,
    settings::{Route, Settings},
    stats::Time,
    status::Shared,
};
use kernel::{prelude::*, time::Delta};
use rdma::{
    qp::{Migration, QueuePair},
    Address, Gid, LinkLayer, Path, PathOptions, PathQuery, Port,
};
use tandem_protocol::link::Alternate;

const RETRY_PAUSE: Delta = Delta::from_millis(500);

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

/// Where the primary's `route` starts and ends, if a connection on `path` can migrate to it.
pub(crate) fn locate(
    fabric: &Fabric,
    settings: &Settings,
    route: Route,
    path: &Path,
) -> Result<(Port, Address), Fault> {
    let cannot = |why| {
        Code::NoPath.because(format_args!(
            "{why}, so only a channel fails over, by reconnecting"
        ))
    };
    if path.port().link_layer() != LinkLayer::InfiniBand {
        return Err(cannot("RoCE has no automatic path migration"));
    }
    let (mut ports, peer) = fabric.route(settings, route)?;
    ports.retain(|port| port.device() == path.port().device());
    if ports.len() > 1 {
        ports.retain(|port| port != path.port());
    }
    if ports.is_empty() {
        return Err(cannot("a QP cannot migrate to another adapter"));
    }
    Ok((fabric::choose(ports, peer, 0)?, peer))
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
    query: Option<PathQuery>,
    tried: Option<Time>,
    armed: bool,
    /// The obstacle that was last logged.
    obstacle: Option<Code>,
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
        if self.obstacle.replace(fault.code) != Some(fault.code) {
            shared
                .log
                .step(format_args!("no alternate path: {}", fault.text));
        }
    }

    /// Takes the next step. `find` starts a query for the alternate of a path, if there is one to try.
    /// The result is a path that is loaded, but not yet armed.
    pub(crate) fn tend(
        &mut self,
        shared: &Shared,
        qp: &QueuePair<Session>,
        find: impl FnOnce(&Path) -> Option<Result<PathQuery, Fault>>,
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
                let started = find(&path)?;
                self.tried = Some(Time::now());
                started.map(|query| self.query = Some(query)).map(|()| None)
            }
        };
        outcome.map_err(|fault| self.report(shared, fault)).ok()?
    }
}
