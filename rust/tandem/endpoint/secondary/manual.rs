// SPDX-License-Identifier: GPL-2.0

//! A secondary with `connect=manual`. It shows one queue pair at a time in `local_info`.

use super::{accepted::Accepted, Secondary};
use crate::{
    endpoint::manual::ManualQp,
    fabric::fault::{Code, Fault},
};
use tandem_protocol::policy::admission::check_limit;

impl Secondary {
    /// The slot of a connection whose `remote_info` is written, but whose primary has not sent yet.
    fn half_open(&self) -> Option<usize> {
        let mut connections = self.connections.iter();
        connections
            .find(|it| !it.supervisor.is_established())
            .map(Accepted::slot)
    }

    /// Makes the next queue pair, unless `local_info` is still in use.
    pub(super) fn renew_manual_qp(&mut self) -> Result<(), Fault> {
        if self.manual_qp.as_ref().is_some_and(ManualQp::is_alive) || self.half_open().is_some() {
            return Ok(());
        }
        self.manual_qp = None;
        self.shared.status.set_exchange(None);
        check_limit(self.connections.checks())
            .map_err(|refusal| Code::Rejected.because(refusal))?;
        let (ports, slot) = (
            self.watch.fabric.served(&self.settings)?,
            self.connections.free_slot(),
        );
        self.manual_qp = Some(ManualQp::new(&self.shared, &self.settings, ports, slot)?);
        Ok(())
    }

    /// Connects the queue pair once `remote_info` is written, and makes the next once the primary has
    /// sent a frame. With `discard`, an unfinished exchange is dropped first.
    #[inline(never)]
    pub(super) fn advance_manual(&mut self, discard: bool) {
        if discard {
            self.manual_qp = None;
            if let Some(slot) = self.half_open() {
                self.connections.remove(slot);
            }
        }
        if let Err(fault) = self.connect_manual_qp() {
            self.shared.status.count_fault(fault.at("remote_info"));
        }
        if self.manual_qp.is_none() && self.obstructed.is_none() {
            self.update_ports();
        }
    }

    #[inline(never)]
    fn connect_manual_qp(&mut self) -> Result<(), Fault> {
        let answer = self
            .manual_qp
            .as_ref()
            .and_then(|_| self.shared.status.take_answer());
        let Some(answer) = answer else {
            return Ok(());
        };
        if let Some(qp) = self.manual_qp.take() {
            self.last_number += 1;
            let supervisor = qp.connect(&self.shared, &answer)?;
            self.connections
                .insert(Accepted::new(supervisor, self.last_number, false))?;
        }
        Ok(())
    }
}
