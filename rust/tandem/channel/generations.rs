// SPDX-License-Identifier: GPL-2.0

//! An endpoint's channel across resets: it holds the current generation, and makes the next.

use super::{attachment::Attachment, generation::Generation, user::User};
use crate::connection::workload::Persistent;
use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
    time::Delta,
};
use rdma_support::random;
use tandem_protocol::{
    channel::{Admission, Pairing},
    wire::hello::Hello,
};

struct Current {
    /// After a reset it is allocated on first use, so that the reset itself cannot fail.
    generation: Option<Arc<Generation>>,
    /// The pairing with which `generation` starts.
    first_pairing: Pairing,
    number: u64,
    has_connected: bool,
    /// How many messages the previous generation left unacknowledged.
    unacknowledged: u64,
    /// A reset lost messages while the channel had no user. The next open fails, to report that.
    loss_unreported: bool,
    removed: bool,
}

impl Current {
    fn generation(&mut self) -> Result<&Arc<Generation>> {
        if self.removed {
            return Err(ENODEV);
        }
        if self.generation.is_none() {
            self.generation = Some(Generation::new(self.first_pairing)?);
        }
        self.generation.as_ref().ok_or(ENOMEM)
    }

    fn pairing(&self) -> Pairing {
        self.generation
            .as_ref()
            .map_or(self.first_pairing, |generation| {
                generation.state.lock().pairing
            })
    }
}

#[pin_data]
pub(crate) struct Generations {
    #[pin]
    current: Mutex<Current>,
    /// How long an exiting writer waits for the peer.
    linger: Delta,
}

impl Generations {
    pub(crate) fn new(linger: Delta) -> Result<Arc<Self>> {
        let mut current = Current {
            generation: None,
            first_pairing: Pairing::new(random::next_u64()),
            number: 1,
            has_connected: false,
            unacknowledged: 0,
            loss_unreported: false,
            removed: false,
        };
        current.generation()?;
        Arc::pin_init(
            pin_init!(Self { current <- new_mutex!(current), linger }),
            GFP_KERNEL,
        )
    }

    /// Adds a user to the current generation.
    pub(crate) fn open(&self) -> Result<User> {
        let mut current = self.current.lock();
        let generation = current.generation()?.clone();
        if core::mem::take(&mut current.loss_unreported) {
            return Err(ECONNRESET);
        }
        Ok(User::new(generation, self.linger))
    }

    /// Gives a new connection access to the current generation, and takes it from the previous one.
    pub(super) fn attach(&self) -> Result<Attachment> {
        Ok(Attachment::new(self.current.lock().generation()?.clone()))
    }

    /// Makes all calls fail with `ENODEV`, because the endpoint is being removed.
    pub(crate) fn remove(&self) {
        let mut current = self.current.lock();
        current.removed = true;
        if let Some(generation) = current.generation.take() {
            generation.end(ENODEV);
        }
    }

    /// How many received messages are unread, and how many written ones are unacknowledged.
    pub(crate) fn backlog(&self) -> (u64, u64) {
        self.current
            .lock()
            .generation
            .as_ref()
            .map_or((0, 0), |generation| {
                let protocol = &generation.state.lock().protocol;
                (protocol.inbox.unread(), protocol.outbox.unacknowledged())
            })
    }

    /// The current generation's number, and how many messages the previous one left unacknowledged.
    pub(crate) fn history(&self) -> (u64, u64) {
        let current = self.current.lock();
        (current.number, current.unacknowledged)
    }
}

impl Persistent for Generations {
    fn admit(&self, hello: &Hello) -> Admission {
        self.current.lock().pairing().admit(hello)
    }

    fn pair(&self, hello: &Hello) -> Result {
        self.current.lock().generation()?.pair(hello);
        Ok(())
    }

    fn is_in_use(&self) -> bool {
        self.current
            .lock()
            .generation
            .as_ref()
            .is_some_and(|generation| {
                let state = generation.state.lock();
                state.pairing.is_paired() || state.users != 0
            })
    }

    fn note_connection(&self) -> bool {
        core::mem::replace(&mut self.current.lock().has_connected, true)
    }

    fn reset(&self) -> u64 {
        let mut current = self.current.lock();
        current.first_pairing = current.pairing().successor(random::next_u64());
        let (unacknowledged, unreported) = current
            .generation
            .take()
            .map_or((0, false), |generation| generation.end(ECONNRESET));
        current.number += 1;
        current.has_connected = false;
        current.unacknowledged = unacknowledged;
        current.loss_unreported |= unreported;
        unacknowledged
    }
}
