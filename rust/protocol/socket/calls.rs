// SPDX-License-Identifier: GPL-2.0

//! What programs do with connections. After each call, a frame may be due.

use super::{
    connection::Phase,
    label::{self, Purpose},
    Connection, Connections, Error, Events, Id, Kind, Owner, Request, Urgency, MAX_PER_CHANNEL,
    MIN_BUFFER,
};
use crate::stream::{Incoming, Memory};

/// The result of [`Connections::read_short`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ShortRead {
    /// It has read `len` bytes.
    Done {
        /// How many.
        len: usize,
        /// Whether that may have made a frame due.
        may_be_due: bool,
    },
    /// Nothing has arrived, and the owner is woken when that changes.
    Empty,
    /// Nothing has changed. The caller must peek and consume.
    Declined,
}

/// Making connections.
impl<M: Memory, O: Owner> Connections<M, O> {
    fn insert(&mut self, owner: O, request: Request, phase: Phase) -> Option<Id> {
        let connection = owner.boxed(|owner| Connection::new(owner, request, phase))?;
        self.switch.table.insert(connection)
    }

    /// Asks the peer for a connection. Fails at [`MAX_PER_CHANNEL`], or if memory is short.
    pub fn connect(&mut self, owner: O, request: Request) -> Option<Id> {
        (self.active() < MAX_PER_CHANNEL).then_some(())?;
        let id = self.insert(owner, request, Phase::Asking)?;
        self.send_request(id).map(|()| id).or_else(|| {
            self.release(id);
            None
        })
    }

    pub(super) fn send_request(&mut self, id: Id) -> Option<()> {
        let (label, streams) = (self.get(id)?.request.into(), self.streams.as_mut()?);
        let stream = streams.open(label)?;
        let number = streams.number(stream);
        self.switch.route_outgoing(stream, id);
        self.change(id, |it| (it.outgoing, it.number) = (Some(stream), number))
    }

    /// Takes the next request of the last frame. Pass it to [`Self::admit`] or [`Self::refuse`].
    #[inline]
    pub fn next_request(&mut self) -> Option<(Incoming, Request)> {
        loop {
            let (stream, label) = self.switch.next_opened()?;
            match label.into() {
                Purpose::Request(request) => return Some((stream, request)),
                // Such as the answer to a request that was given up.
                _ => self.refuse(stream),
            }
        }
    }

    /// Gives the sender of a request `ECONNREFUSED`.
    pub fn refuse(&mut self, stream: Incoming) {
        self.streams.iter_mut().for_each(|it| it.stop(stream, 0));
    }

    /// Makes a connection for a request, without answering yet. If it cannot, it refuses.
    pub fn admit(&mut self, stream: Incoming, request: Request, owner: O) -> Option<Id> {
        let Some(id) = self.insert(owner, request, Phase::Asked) else {
            self.refuse(stream);
            return None;
        };
        self.switch.route_incoming(stream, Some(id));
        self.change(id, |it| it.incoming = Some(stream));
        Some(id)
    }

    /// Answers an admitted request, so that the client's `connect` succeeds. Returns whether that has
    /// happened, now or before.
    pub fn answer(&mut self, id: Id) -> bool {
        let asked = self.get(id).filter(|it| it.phase == Phase::Asked);
        if let (Some(request), Some(streams)) = (asked.and_then(|it| it.incoming), self.streams()) {
            let stream = streams.open(label::answer(request.slot(), request.number()));
            stream.inspect(|&stream| self.switch.route_outgoing(stream, id));
            self.change(id, |it| match stream {
                Some(_) => (it.outgoing, it.was_answered, it.phase) = (stream, true, Phase::Open),
                None => it.abort(),
            });
        }
        self.get(id).is_some_and(Connection::was_answered)
    }

    /// Lets `edit` attach or detach the program.
    pub fn edit_owner(&mut self, id: Id, edit: impl FnOnce(&mut O)) {
        self.change(id, |it| edit(&mut it.owner));
    }
}

/// Writing and reading. Each direction must have one caller at a time, also between these calls.
impl<M: Memory, O: Owner> Connections<M, O> {
    /// Sends a record of `len` bytes in one step, if it is short and nothing stands in its way. `fill`
    /// writes all of it, or fails. Otherwise nothing changes, and the caller takes the steps from
    /// [`Self::room`] to [`Self::commit`]. Returns whether a frame may be due.
    #[inline(always)]
    pub fn write_short(
        &mut self,
        id: Id,
        len: usize,
        limit: usize,
        fill: impl FnOnce(&mut [u8]) -> bool,
    ) -> Option<bool> {
        let connection = self.switch.table.get_mut(id)?;
        (connection.phase == Phase::Open && !connection.is_write_shut && len != 0).then_some(())?;
        let (stream, streams) = (connection.outgoing?, self.streams.as_mut()?);
        let (outbox, is_stream) = (
            &mut connection.outbox,
            connection.request.kind == Kind::Stream,
        );
        let growth = match is_stream && outbox.can_merge(len) {
            true => outbox.merge(len, limit, fill),
            false => outbox.push(len, limit, fill),
        };
        streams.write(stream, growth?);
        Some(streams.is_write_urgent())
    }

    /// Reads a message, or `least` to `room` bytes, in one step if they are there and are short. `take`
    /// copies all of them, or fails.
    #[inline(always)]
    pub fn read_short(
        &mut self,
        id: Id,
        (least, room): (usize, usize),
        limit: usize,
        take: impl FnOnce(&[u8]) -> bool,
    ) -> ShortRead {
        let Some(it) = self.switch.table.get_mut(id) else {
            return ShortRead::Declined;
        };
        let Some(len) = it.inbox.pop(&mut it.owner, (least, room), limit, take) else {
            return match it.inbox.is_empty() && it.inbox.wanted == 0 && !it.is_read_shut {
                true => ShortRead::Empty,
                false => ShortRead::Declined,
            };
        };
        let may_be_due = !it.inbox.has_no_grant();
        if may_be_due {
            self.switch.settle(id, self.streams.as_mut());
        }
        ShortRead::Done { len, may_be_due }
    }

    /// How many of `wanted` bytes may be written now, if `SO_SNDBUF` is `limit`. With 0, the owner
    /// is woken when there is room.
    #[inline]
    pub fn room(&mut self, id: Id, wanted: usize, limit: usize) -> usize {
        let connection = self.switch.table.get_mut(id);
        let room = connection.map_or(0, |it| it.outbox.room(&mut it.owner, wanted, limit));
        if room == 0 {
            self.change(id, |it| it.full_at = Some(limit));
        }
        room
    }

    /// Makes room for a whole message of `len` bytes, once there is [room](Self::room) for part of it.
    #[inline]
    pub fn stretch(&mut self, id: Id, len: usize) -> Result<(), Error> {
        let connection = self.switch.table.get_mut(id);
        let fits = connection.is_some_and(|it| it.outbox.stretch(&mut it.owner, len));
        fits.then_some(()).ok_or(Error::Exhausted)
    }

    /// Whether `poll` reports room. If not, the owner is woken when there is.
    #[inline]
    pub fn poll_room(&mut self, id: Id, limit: usize) -> bool {
        let connection = self.switch.table.get_mut(id);
        let is_writable = connection.is_none_or(|it| it.outbox.make_writable(&mut it.owner, limit));
        if !is_writable {
            self.change(id, |it| it.full_at = Some(limit));
        }
        is_writable
    }

    /// Adds up to `len` bytes to the draft of a record, of at most [`MAX_MESSAGE`] in all. `fill`
    /// writes a piece, and returns how much of it.
    ///
    /// Returns how many bytes were added, or `None` if the caller must [supply](Self::supply) a page.
    ///
    /// [`MAX_MESSAGE`]: crate::wire::MAX_MESSAGE
    #[inline(always)]
    pub fn draft(
        &mut self,
        id: Id,
        len: usize,
        fill: impl FnMut(&mut [u8]) -> usize,
    ) -> Option<usize> {
        let connection = self.switch.table.get_mut(id)?;
        connection.outbox.draft(&connection.owner, len, fill)
    }

    /// Adds a page to the send buffer. Fails if memory is short.
    pub fn supply(&mut self, id: Id, page: O::Page) -> Result<(), Error> {
        let connection = self.switch.table.get_mut(id);
        let added = connection.and_then(|it| it.outbox.add_page(&it.owner, page));
        added.ok_or(Error::Exhausted)
    }

    /// Sends the draft, unless the connection cannot send.
    #[inline(always)]
    pub fn commit(&mut self, id: Id) {
        let connection = self.switch.table.get_mut(id);
        let open = connection.filter(|it| it.phase == Phase::Open && !it.is_write_shut);
        if let (Some(connection), Some(streams)) = (open, &mut self.streams) {
            if let Some((stream, len)) = connection.outgoing.zip(connection.outbox.commit()) {
                streams.write(stream, len);
            }
        }
    }

    /// Drops the draft, if there is one.
    pub fn discard_draft(&mut self, id: Id) {
        self.change(id, |it| it.outbox.discard_draft(&mut it.owner));
    }

    /// Removes `len` bytes that were read, or the whole next message. `limit` is `SO_RCVBUF`.
    #[inline(always)]
    pub fn consume(&mut self, id: Id, len: usize, limit: usize) {
        self.change(id, |it| it.inbox.remove(&mut it.owner, len, limit));
    }

    /// Makes sure that `len` unread bytes can arrive, because the program waits for so many.
    #[inline]
    pub fn want(&mut self, id: Id, len: usize) {
        if self.get(id).is_some_and(|it| it.inbox.wanted != len) {
            self.change(id, |it| it.inbox.wanted = len);
        }
    }
}

/// Ending connections.
impl<M: Memory, O: Owner> Connections<M, O> {
    /// `shutdown`, on a connection that was answered.
    pub fn shut_down(&mut self, id: Id, read: bool, write: bool) {
        self.change(id, |it| {
            it.is_read_shut |= read;
            if write {
                it.shut_write();
            }
            it.events = Events::ALL;
        });
    }

    /// Resets the connection. Its program gets `error`, if there is one.
    pub fn abort(&mut self, id: Id, error: Option<Error>) {
        self.change(id, |it| match error {
            Some(error) => it.fail(error),
            None => it.abort(),
        });
    }

    /// `close`. As in TCP, unread data makes it a reset. With `lingers`, the owner is woken when
    /// [`Connection::is_delivered`].
    pub fn end(&mut self, id: Id, lingers: bool) {
        self.change(id, |it| it.close(lingers));
    }

    /// [Ends](Self::end) the connection, and gives up `id`. What was written is still delivered,
    /// unless the node is out of memory for sockets.
    pub fn release(&mut self, id: Id) {
        // The end comes first, so that it stays clean if the abort below loses nothing.
        self.end(id, false);
        self.change(id, |it| {
            it.outbox.shrink(&mut it.owner);
            // No limit on descriptors bounds what closed connections hold.
            if !it.outbox.is_empty() && !it.owner.insist(MIN_BUFFER, Urgency::Low) {
                it.abort();
            }
            it.is_released = true;
        });
    }

    /// Sets `TCP_USER_TIMEOUT`.
    pub fn set_timeout(&mut self, id: Id, ms: u32) {
        self.change(id, |it| it.timeout_ms = ms);
    }

    /// Frees one received frame that has been unread since the last [`Self::tick`], by copying its data.
    /// Returns whether there was one. Call it before each tick, until it returns `false`.
    pub fn return_frame(&mut self, id: Id) -> bool {
        let connection = self.switch.table.get_mut(id);
        connection.is_some_and(|it| it.inbox.return_frame())
    }

    /// Ends the connection if its time is up, frees its spare pages, and asks again for memory that it
    /// was refused. Call this for each, every so often. `now_ms` is from any monotonic clock, and
    /// `is_connected` describes the channel.
    pub fn tick(&mut self, id: Id, now_ms: u64, is_connected: bool) {
        let has_work = |it: &Connection<O>| {
            let has_excess = it.inbox.has_excess() || it.outbox.has_excess();
            has_excess || it.timeout_ms != 0 || it.is_released || it.inbox.is_denied
        };
        if self.get(id).is_some_and(has_work) {
            self.change(id, |it| {
                it.inbox.trim();
                it.outbox.trim(&mut it.owner);
                it.expire(now_ms, is_connected);
            });
        }
    }
}
