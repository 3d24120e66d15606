// SPDX-License-Identifier: GPL-2.0

//! One attempt to connect: choosing a port, resolving the paths, and sending the REQ.

use super::dialer::{Dialer, Step};
use crate::{
    config::Route,
    connection::{alternate, log::Log, prepare::Siblings},
    endpoint::manual::ManualQp,
    fabric::{
        candidate::{self, Candidate},
        fault::Fault,
        retry::Connector,
    },
};
use core::fmt::Display;
use kernel::prelude::*;
use rdma::{cm::ServiceId, Path, PathQuery};

/// Logs a step of the attempt, unless an earlier attempt got as far.
fn trace(connector: &mut Connector, log: Option<&Log>, line: &dyn Display) {
    if let Some(log) = log.filter(|_| connector.count_step()) {
        log.step(line);
    }
}

impl Dialer {
    /// Only a check's first connection on each route logs its steps. The others would repeat them.
    pub(super) fn logs_steps(&self) -> bool {
        self.preference.port.is_none()
    }

    fn trace(&mut self, line: &dyn Display) {
        let log = self.logs_steps().then(|| self.shared.log());
        trace(&mut self.connector, log, line);
    }

    /// Sets `state` to `connecting` if a port was found, and otherwise to `waiting`.
    fn publish_choice<T>(&self, choice: Result<T, Fault>) -> Result<T, Fault> {
        match &choice {
            Ok(_) => self.shared.status.connecting(),
            Err(fault) => self.shared.status.waiting(fault.clone()),
        }
        choice
    }

    #[inline(never)]
    pub(super) fn make_manual_qp(&mut self) -> Result<Step, Fault> {
        self.shared.status.set_exchange(None);
        let ports = self.fabric.ports(self.settings.device);
        let qp =
            ports.and_then(|ports| ManualQp::new(&self.shared, &self.settings, ports, self.slot));
        self.publish_choice(qp).map(Step::AwaitRemoteInfo)
    }

    #[inline(never)]
    pub(super) fn poll_remote_info(&mut self, qp: ManualQp) -> Step {
        if !qp.is_alive() {
            return Step::Pause;
        }
        let Some(answer) = self.shared.status.take_answer() else {
            return Step::AwaitRemoteInfo(qp);
        };
        match qp.connect(&self.shared, &answer) {
            Ok(supervisor) => self.supervise(supervisor),
            Err(fault) => self.fail(fault),
        }
    }

    /// The candidate whose turn it is.
    fn choose(&mut self) -> Result<Candidate, Fault> {
        let mut all = candidate::all(&self.fabric, &self.settings);
        self.preference
            .order(all.as_deref_mut().unwrap_or_default());
        // The connector must see every attempt, also one without candidates.
        let chosen = self
            .connector
            .choose(all.as_deref().unwrap_or_default())
            .cloned();
        all?;
        Ok(chosen.ok_or(ENODEV)?)
    }

    /// Starts an attempt with a query for the path.
    #[inline(never)]
    pub(super) fn resolve(&mut self) -> Result<Step, Fault> {
        let choice = self.choose();
        let candidate = self.publish_choice(choice)?;
        let port = &candidate.port;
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
        let mut options = candidate.options(&self.settings);
        options.max_mtu = self.connector.max_mtu();
        let notifier = self.shared.notifier(self.slot);
        let query = PathQuery::start(port, candidate.peer, options, move || notifier.notify());
        query
            .map(Step::Resolve)
            .map_err(|error| Fault::from(error).at(port))
    }

    /// Once the path is known, starts to resolve its alternate, or else sends the REQ.
    #[inline(never)]
    pub(super) fn poll_path(&mut self, mut query: PathQuery) -> Result<Step, Fault> {
        let port = self.connector.candidate().map(|it| it.port.clone());
        let (Some(path), Some(port)) = (query.poll(), port) else {
            return Ok(Step::Resolve(query));
        };
        let path = path.map_err(|error| Fault::from(error).at(&port))?;
        match self
            .other_route()
            .map(|route| self.query_alternate(route, &path, 0))
        {
            Some(Ok(query)) => Ok(Step::ResolveAlternate(query, path)),
            // If the query cannot start, the established connection tries again and logs the reason.
            _ => self.send_request(&path).map_err(|fault| fault.at(&port)),
        }
    }

    /// Once the query is over, sends the REQ, with the alternate if a usable one was found.
    #[inline(never)]
    pub(super) fn poll_alternate(
        &mut self,
        mut query: PathQuery,
        path: Path,
    ) -> Result<Step, Fault> {
        let Some(found) = query.poll() else {
            return Ok(Step::ResolveAlternate(query, path));
        };
        let both = found.and_then(|found| path.with_alternate(&found));
        self.send_request(both.as_ref().unwrap_or(&path))
            .map_err(|fault| fault.at(path.port()))
    }

    /// The route that the current candidate does not use, if `alt_peer` is set.
    pub(super) fn other_route(&self) -> Option<Route> {
        self.settings.other(self.connector.candidate()?.route)
    }

    /// Starts to resolve `route` as the alternate of `path`. `turn` picks among the route's candidates.
    pub(super) fn query_alternate(
        &self,
        route: Route,
        path: &Path,
        turn: usize,
    ) -> Result<PathQuery, Fault> {
        if let Some(reason) = self.connector.alternate_rejection() {
            return Err(alternate::refused(reason));
        }
        let other = alternate::locate(&self.fabric, &self.settings, route, path, turn)?;
        let (notifier, options) = (
            self.shared.notifier(self.slot),
            other.options(&self.settings),
        );
        alternate::query(notifier, path, options, (other.port, other.peer))
    }

    #[inline(never)]
    fn trace_path(&mut self, path: &Path) {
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
    }

    #[inline(never)]
    fn send_request(&mut self, path: &Path) -> Result<Step, Fault> {
        self.trace_path(path);
        let log = self.logs_steps().then(|| self.shared.log());
        let (shared, connector, port) = (&self.shared, &mut self.connector, path.port());
        let siblings = Siblings {
            vector: shared.status.last_vector(port.device()),
            is_held: self.is_held,
            ..Siblings::default()
        };
        let mut trace = |line: &dyn Display| trace(connector, log, line);
        let prepared =
            shared.prepare(&self.settings, port, None, self.slot, siblings, &mut trace)?;
        let (service, id) = (
            self.settings.service,
            ServiceId::from_port(self.settings.service),
        );
        let supervisor = prepared.connect(path, id)?;
        trace(&format_args!(
            "REQ sent to {}, service {service} (ID {id})",
            path.dgid()
        ));
        Ok(Step::Supervise(supervisor))
    }
}
