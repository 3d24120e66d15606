// SPDX-License-Identifier: GPL-2.0

//! The succession of an endpoint's channels.

use super::{
    pipe::{Attachment, Pipe},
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
    hello::Hello,
};

struct Succession {
    /// Made when it is first needed, so that a reset cannot fail.
    pipe: Option<Arc<Pipe>>,
    /// What the next pipe starts with.
    fresh: Pairing,
    generation: u64,
    has_connected: bool,
    /// Of the generation before.
    unacknowledged: u64,
    /// Messages were lost while nobody had the channel open.
    loss_untold: bool,
    removed: bool,
}

impl Succession {
    fn pipe(&mut self) -> Result<&Arc<Pipe>> {
        if self.removed {
            return Err(ENODEV);
        }
        if self.pipe.is_none() {
            self.pipe = Some(Pipe::new(self.fresh)?);
        }
        self.pipe.as_ref().ok_or(ENOMEM)
    }

    fn pairing(&self) -> Pairing {
        self.pipe
            .as_ref()
            .map_or(self.fresh, |pipe| pipe.state.lock().pairing)
    }
}

#[pin_data]
pub(crate) struct Hub {
    #[pin]
    succession: Mutex<Succession>,
    /// How long an exiting writer waits for the peer.
    linger: Delta,
}

impl Hub {
    pub(crate) fn new(linger: Delta) -> Result<Arc<Self>> {
        let mut succession = Succession {
            pipe: None,
            fresh: Pairing::new(random::next_u64()),
            generation: 1,
            has_connected: false,
            unacknowledged: 0,
            loss_untold: false,
            removed: false,
        };
        succession.pipe()?;
        Arc::pin_init(
            pin_init!(Self { succession <- new_mutex!(succession), linger }),
            GFP_KERNEL,
        )
    }

    pub(super) fn open(&self) -> Result<User> {
        let mut succession = self.succession.lock();
        let pipe = succession.pipe()?.clone();
        if core::mem::take(&mut succession.loss_untold) {
            return Err(ECONNRESET);
        }
        Ok(User::new(pipe, self.linger))
    }

    /// Makes a new connection the only one that the channel listens to.
    pub(crate) fn attach(&self) -> Result<Attachment> {
        Ok(Attachment::new(self.succession.lock().pipe()?.clone()))
    }

    pub(crate) fn admit(&self, hello: &Hello) -> Admission {
        self.succession.lock().pairing().admit(hello)
    }

    /// Whether a reset would matter to anybody.
    pub(crate) fn is_used(&self) -> bool {
        self.succession.lock().pipe.as_ref().is_some_and(|pipe| {
            let state = pipe.state.lock();
            state.pairing.is_paired() || state.users != 0
        })
    }

    /// Records a connection, and says whether this generation has had one before.
    pub(crate) fn note_connection(&self) -> bool {
        core::mem::replace(&mut self.succession.lock().has_connected, true)
    }

    /// Ends the present generation, and says how many of its messages were never acknowledged.
    pub(crate) fn reset(&self) -> u64 {
        let mut succession = self.succession.lock();
        succession.fresh = succession.pairing().successor(random::next_u64());
        let (unacknowledged, untold) = succession
            .pipe
            .take()
            .map_or((0, false), |pipe| pipe.end(ECONNRESET));
        succession.generation += 1;
        succession.has_connected = false;
        succession.unacknowledged = unacknowledged;
        succession.loss_untold |= untold;
        unacknowledged
    }

    /// The endpoint is going.
    pub(crate) fn remove(&self) {
        let mut succession = self.succession.lock();
        succession.removed = true;
        if let Some(pipe) = succession.pipe.take() {
            pipe.end(ENODEV);
        }
    }

    /// How many messages await a reader here, and how many the peer has yet to acknowledge.
    pub(crate) fn backlog(&self) -> (u64, u64) {
        self.succession.lock().pipe.as_ref().map_or((0, 0), |pipe| {
            let wire = &pipe.state.lock().wire;
            (wire.inbox.unread(), wire.outbox.unacknowledged())
        })
    }

    /// The present generation's number, and what the one before left unacknowledged.
    pub(crate) fn history(&self) -> (u64, u64) {
        let succession = self.succession.lock();
        (succession.generation, succession.unacknowledged)
    }
}
