// SPDX-License-Identifier: GPL-2.0

//! The current of an endpoint's channels.

use super::{
    generation::{Attachment, Generation},
    user::User,
};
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
    /// Made when it is first needed, so that a reset cannot fail.
    generation: Option<Arc<Generation>>,
    /// What the next generation starts with.
    fresh: Pairing,
    number: u64,
    has_connected: bool,
    /// Of the generation before.
    unacknowledged: u64,
    /// Messages were lost while nobody had the channel open.
    loss_untold: bool,
    removed: bool,
}

impl Current {
    fn generation(&mut self) -> Result<&Arc<Generation>> {
        if self.removed {
            return Err(ENODEV);
        }
        if self.generation.is_none() {
            self.generation = Some(Generation::new(self.fresh)?);
        }
        self.generation.as_ref().ok_or(ENOMEM)
    }

    fn pairing(&self) -> Pairing {
        self.generation
            .as_ref()
            .map_or(self.fresh, |generation| generation.state.lock().pairing)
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
            fresh: Pairing::new(random::next_u64()),
            number: 1,
            has_connected: false,
            unacknowledged: 0,
            loss_untold: false,
            removed: false,
        };
        current.generation()?;
        Arc::pin_init(
            pin_init!(Self { current <- new_mutex!(current), linger }),
            GFP_KERNEL,
        )
    }

    pub(super) fn open(&self) -> Result<User> {
        let mut current = self.current.lock();
        let generation = current.generation()?.clone();
        if core::mem::take(&mut current.loss_untold) {
            return Err(ECONNRESET);
        }
        Ok(User::new(generation, self.linger))
    }

    /// Makes a new connection the only one that the channel listens to.
    pub(crate) fn attach(&self) -> Result<Attachment> {
        Ok(Attachment::new(self.current.lock().generation()?.clone()))
    }

    pub(crate) fn admit(&self, hello: &Hello) -> Admission {
        self.current.lock().pairing().admit(hello)
    }

    /// Whether a reset would matter to anybody.
    pub(crate) fn is_used(&self) -> bool {
        self.current
            .lock()
            .generation
            .as_ref()
            .is_some_and(|generation| {
                let state = generation.state.lock();
                state.pairing.is_paired() || state.users != 0
            })
    }

    /// Records a connection, and says whether this generation has had one before.
    pub(crate) fn note_connection(&self) -> bool {
        core::mem::replace(&mut self.current.lock().has_connected, true)
    }

    /// Ends the present generation, and says how many of its messages were never acknowledged.
    pub(crate) fn reset(&self) -> u64 {
        let mut current = self.current.lock();
        current.fresh = current.pairing().successor(random::next_u64());
        let (unacknowledged, untold) = current
            .generation
            .take()
            .map_or((0, false), |generation| generation.end(ECONNRESET));
        current.number += 1;
        current.has_connected = false;
        current.unacknowledged = unacknowledged;
        current.loss_untold |= untold;
        unacknowledged
    }

    /// The endpoint is going.
    pub(crate) fn remove(&self) {
        let mut current = self.current.lock();
        current.removed = true;
        if let Some(generation) = current.generation.take() {
            generation.end(ENODEV);
        }
    }

    /// How many messages await a reader here, and how many the peer has yet to acknowledge.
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

    /// The present generation's number, and what the one before left unacknowledged.
    pub(crate) fn history(&self) -> (u64, u64) {
        let current = self.current.lock();
        (current.number, current.unacknowledged)
    }
}
