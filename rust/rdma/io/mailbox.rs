// SPDX-License-Identifier: GPL-2.0

//! The way to a queue's handler from other contexts.

use super::shared::Shared;
use crate::runtime::{Cause, CauseResult, Error, Fifo, Refused};
use kernel::{prelude::*, sync::Arc};
use rdma_support::{compat::SpinLockIrq, new_shared};

struct Contents<M> {
    items: Fifo<M>,
    /// Why no more is taken.
    refusal: Option<Error>,
}

// The items are never pinned.
impl<M> Unpin for Contents<M> {}

#[pin_data]
struct Inner<M> {
    #[pin]
    contents: SpinLockIrq<Contents<M>>,
    shared: Arc<Shared>,
}

/// Carries values of type `M` to [`super::Handler::mail`], in order. It does not keep its queue open.
///
/// Its methods, cloning and dropping work in any context, a hard interrupt included.
pub struct Mailbox<M>(Arc<Inner<M>>);

impl<M> Mailbox<M> {
    pub(super) fn new(shared: Arc<Shared>, capacity: usize) -> CauseResult<Self> {
        let contents = Contents {
            items: Fifo::new(capacity)?,
            refusal: None,
        };
        let inner = pin_init!(Inner {
            contents <- new_shared!(SpinLockIrq(contents), "rdma::io::Mailbox"),
            shared,
        });
        Ok(Self(Arc::pin_init(inner, GFP_KERNEL)?))
    }

    /// Puts `mail` in the box, and wakes the handler. If this succeeds, the handler will get it.
    ///
    /// # Errors
    ///
    /// The error returns `mail`, with one of these causes:
    ///
    /// - [`Cause::QueueFull`] if the box holds [`super::Config::mail`] items.
    /// - If the queue has been torn down: the reason, as for [`super::Handler::closed`].
    #[inline]
    pub fn send(&self, mail: M) -> Result<(), Refused<M>> {
        let mut contents = self.0.contents.lock();
        if let Some(reason) = contents.refusal {
            return Err(Refused(reason, mail));
        }
        let full = |mail| Refused(Cause::QueueFull.during(phrase!("sending mail")), mail);
        contents.items.push(mail).map_err(full)?;
        let is_first = contents.items.len() == 1;
        drop(contents);
        if is_first {
            self.0.shared.update(|inbox| inbox.has_mail = true);
        }
        Ok(())
    }

    /// Ends the connection, even while the handler sleeps. See [`super::Context::disconnect`].
    pub fn disconnect(&self) {
        let reason = Cause::Disconnected.during(phrase!("disconnecting"));
        self.0.shared.inbox.lock().close(reason);
    }

    /// Takes the oldest item. If there are more, the handler will be called for them.
    #[inline]
    pub(super) fn take(&self) -> Option<M> {
        let mut contents = self.0.contents.lock();
        let mail = contents.items.pop();
        let has_more = contents.items.len() != 0;
        drop(contents);
        if has_more {
            self.0.shared.update(|inbox| inbox.has_mail = true);
        }
        mail
    }

    pub(super) fn refuse(&self, reason: Error) {
        self.0.contents.lock().refusal = Some(reason);
    }

    #[inline]
    pub(super) fn shared(&self) -> &Arc<Shared> {
        &self.0.shared
    }
}

impl<M> Clone for Mailbox<M> {
    #[inline]
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}
