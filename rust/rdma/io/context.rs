// SPDX-License-Identifier: GPL-2.0

//! Posting requests from a queue's handler.

use super::{
    runner::State,
    table::{Table, Transfer},
    Handler, Mailbox, Pages,
};
use crate::{
    memory::Remote,
    runtime::{Access, Cause, CauseResult, Error, Phrase, Refused, Result},
};
use kernel::{
    sync::Arc,
    time::{Delta, Instant},
};

/// The result of a request, whose refusal returns the pages and the tag.
type Posted<H, T = ()> =
    core::result::Result<T, Refused<(<H as Handler>::Pages, <H as Handler>::Tag)>>;

/// A queue, as its [`Handler`] uses it. Its methods may sleep.
///
/// Every request can be refused with one of these causes:
///
/// - [`Cause::QueueFull`] if the table or the send queue has no room. [`Handler::has_room`] follows when
///   a request has ended.
/// - [`Cause::Errno`] if memory runs out, or the pages cannot be mapped.
/// - If the queue is being torn down: the reason, as for [`Handler::closed`].
///
/// If the driver refuses a request later, when it is posted, the queue closes with that reason.
pub struct Context<'a, H: Handler>(pub(super) &'a mut State<H>);

/// Pages that the peer can reach. Give it to [`Context::revoke`] to get them back. Otherwise they stay
/// exposed until the queue closes.
///
/// # Invariants
///
/// It is the only value for the exposure that request `index` of `queue` has.
#[must_use = "the pages come back only when the exposure is revoked"]
pub struct Exposure {
    queue: Arc<super::Shared>,
    index: u16,
    remote: Remote,
}

impl Exposure {
    /// The address, key and length to send to the peer. That can be done at once.
    pub fn remote(&self) -> Remote {
        self.remote
    }
}

impl<H: Handler> Context<'_, H> {
    #[inline]
    fn with_table<T>(
        &self,
        step: Phrase,
        run: impl FnOnce(&mut Table) -> CauseResult<T>,
    ) -> Result<T> {
        (self.0.mailbox.shared().with_table(run)).map_err(|cause| self.explain(cause, step))
    }

    #[cold]
    fn explain(&self, cause: Cause, step: Phrase) -> Error {
        match cause {
            Cause::Disconnected => self.0.reason(),
            _ => cause.during(step),
        }
    }

    /// Calls `start`, and keeps `pages` and `tag` for the request whose index it returns.
    #[inline]
    fn request<T>(
        &mut self,
        step: Phrase,
        pages: H::Pages,
        tag: H::Tag,
        start: impl FnOnce(&mut Table, &H::Pages) -> CauseResult<(u16, T)>,
    ) -> Posted<H, T> {
        match self.with_table(step, |table| start(table, &pages)) {
            Ok((index, value)) => {
                // INVARIANT: The request cannot be reported as ended before this call of the handler returns.
                self.0.owners[usize::from(index)] = Some((tag, pages));
                Ok(value)
            }
            Err(error) => Err(Refused(error, (pages, tag))),
        }
    }

    /// Sends a copy of `message`. No call reports its completion.
    ///
    /// # Errors
    ///
    /// Those of [`Context`], and [`Cause::Limit`] if `message` is longer than [`super::Config::send_size`].
    #[inline]
    #[doc(alias = "IB_WR_SEND")]
    pub fn send(&mut self, message: &[u8]) -> Result {
        self.with_table(phrase!("sending"), |table| table.send(message, None))
    }

    /// As [`Self::send`], and invalidates the peer's `key`, which saves the peer from doing that.
    ///
    /// # Errors
    ///
    /// As for [`Self::send`], and [`Cause::Mismatch`] if our adapter cannot invalidate keys.
    #[inline]
    #[doc(alias = "IB_WR_SEND_WITH_INV")]
    pub fn send_invalidating(&mut self, message: &[u8], key: u32) -> Result {
        self.with_table(phrase!("sending"), |table| table.send(message, Some(key)))
    }

    /// Sends one message that is a copy of `header`, followed by `pages`. [`Handler::completed`] follows.
    ///
    /// # Errors
    ///
    /// As for [`Self::send`], and [`Cause::Limit`] if `pages` has no segments, or more than the adapter can
    /// gather. Some adapters can gather none after a header.
    pub fn send_with_pages(&mut self, header: &[u8], pages: H::Pages, tag: H::Tag) -> Posted<H> {
        self.request(phrase!("sending"), pages, tag, |table, pages| {
            // SAFETY: `request` keeps the pages.
            Ok((unsafe { table.gather(header, pages.segments()) }?, ()))
        })
    }

    /// Fills `pages` with all of `from`. [`Handler::completed`] follows. Later requests do not wait for the
    /// data.
    ///
    /// # Errors
    ///
    /// As for [`Self::write`], and [`Cause::Mismatch`] if the peer allows no RDMA READ.
    #[inline]
    #[doc(alias = "IB_WR_RDMA_READ", alias = "rdma_rw_ctx_init")]
    pub fn read(&mut self, pages: H::Pages, from: Remote, tag: H::Tag) -> Posted<H> {
        const STEP: Phrase = phrase!("posting a READ");
        // On Soft-RoCE such a READ would never complete.
        if !self.0.may_read {
            let cause = mismatch!("the connection allows no RDMA READ; see Config::reads");
            return Err(Refused(cause.during(STEP), (pages, tag)));
        }
        self.transfer(STEP, pages, from, tag, Transfer::Read)
    }

    /// Writes `pages` over all of `to`. [`Handler::completed`] follows. The peer has the data before any
    /// later message.
    ///
    /// # Errors
    ///
    /// Those of [`Context`], and [`Cause::Limit`] if the two sizes differ, or if `pages` has no segments or
    /// more than [`super::Config::transfer_pages`].
    #[inline]
    #[doc(alias = "IB_WR_RDMA_WRITE")]
    pub fn write(&mut self, pages: H::Pages, to: Remote, tag: H::Tag) -> Posted<H> {
        self.transfer(phrase!("posting a WRITE"), pages, to, tag, Transfer::Write)
    }

    /// As [`Self::write`], for a handler that is in no hurry for the pages. That saves an interrupt:
    /// [`Handler::completed`] may wait until a later WRITE or message is signalled, as every eighth such
    /// WRITE is. On a queue that can expose pages, this is the same as [`Self::write`].
    ///
    /// # Errors
    ///
    /// As for [`Self::write`].
    #[inline]
    pub fn write_unsignalled(&mut self, pages: H::Pages, to: Remote, tag: H::Tag) -> Posted<H> {
        self.transfer(
            phrase!("posting a WRITE"),
            pages,
            to,
            tag,
            Transfer::UnsignalledWrite,
        )
    }

    #[inline]
    fn transfer(
        &mut self,
        step: Phrase,
        pages: H::Pages,
        remote: Remote,
        tag: H::Tag,
        kind: Transfer,
    ) -> Posted<H> {
        self.request(step, pages, tag, |table, pages| {
            Cause::limit(
                phrase!("bytes in the pages"),
                pages.size(),
                remote.size()..=remote.size(),
            )?;
            // SAFETY: The sizes agree, and `request` keeps the pages.
            let index = unsafe { table.transfer(pages.segments(), remote, kind) }?;
            Ok((index, ()))
        })
    }

    /// Registers `pages` with an MR of the queue's pool, under a new key. The peer can then reach them.
    ///
    /// # Errors
    ///
    /// Those of [`Context`], and:
    ///
    /// - [`Cause::Limit`] if `pages` has no segments, or more than [`super::Config::exposure_pages`].
    /// - [`Cause::Mismatch`] if `access` is [`Access::None`], or if there is a gap: only the first segment
    ///   can start within a page, and only the last can end within one.
    #[doc(
        alias = "IB_WR_REG_MR",
        alias = "ib_mr_pool_get",
        alias = "ib_map_mr_sg"
    )]
    pub fn expose(&mut self, pages: H::Pages, access: Access, tag: H::Tag) -> Posted<H, Exposure> {
        let queue = self.0.mailbox.shared().clone();
        self.request(phrase!("exposing pages"), pages, tag, |table, pages| {
            if access == Access::None {
                return Err(mismatch!("the access is Access::None"));
            }
            // SAFETY: `request` keeps the pages.
            let (index, remote) = unsafe { table.expose(pages.segments(), pages.size(), access) }?;
            // INVARIANT: The exposure is new.
            Ok((
                index,
                Exposure {
                    queue,
                    index,
                    remote,
                },
            ))
        })
    }

    /// Ends an exposure. [`Handler::completed`] returns its pages once the key is dead. That needs no work
    /// request if a message of the peer's, which the handler has received, has invalidated the key. The
    /// exceptions are Soft-RoCE, Soft-iWARP, hfi1 and hns, where only a deregistration is sure to end access.
    ///
    /// If the queue is being torn down, this does nothing, and the pages come back all the same.
    ///
    /// # Errors
    ///
    /// The error returns `exposure`, with [`Cause::QueueFull`], or with [`Cause::Mismatch`] if it belongs to
    /// another queue.
    #[doc(alias = "IB_WR_LOCAL_INV")]
    pub fn revoke(&mut self, exposure: Exposure) -> core::result::Result<(), Refused<Exposure>> {
        const STEP: Phrase = phrase!("revoking an exposure");
        let shared = self.0.mailbox.shared();
        if !Arc::ptr_eq(shared, &exposure.queue) {
            let cause = mismatch!("the exposure belongs to another queue");
            return Err(Refused(cause.during(STEP), exposure));
        }
        // SAFETY: By the exposure's invariant, and it is given back only if nothing was done.
        match shared.with_table(|table| unsafe { table.revoke(exposure.index) }) {
            Ok(()) => {}
            Err(Cause::QueueFull) => return Err(Refused(Cause::QueueFull.during(STEP), exposure)),
            Err(cause) => shared.inbox.lock().close(cause.during(STEP)),
        }
        Ok(())
    }

    /// `false` after [`Self::disconnect`], and in the calls that follow the teardown.
    #[inline]
    pub fn is_open(&self) -> bool {
        self.0.is_open
    }

    /// The queue's mailbox, to clone for work that ends elsewhere.
    #[inline]
    pub fn mailbox(&self) -> &Mailbox<H::Mail> {
        &self.0.mailbox
    }

    /// Has [`Handler::expired`] called after `delay`, instead of at any earlier setting. `None` stops the
    /// timer.
    pub fn set_timer(&mut self, delay: Option<Delta>) {
        self.0.timer = delay.map(|delay| (Instant::now(), delay.max(Delta::ZERO)));
    }

    /// Ends the connection at once. Requests and sends that have not completed may be lost.
    #[doc(alias = "rdma_disconnect")]
    pub fn disconnect(&mut self) {
        self.0.is_open = false;
        self.0.mailbox.disconnect();
    }
}
