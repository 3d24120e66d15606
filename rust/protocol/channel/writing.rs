// SPDX-License-Identifier: GPL-2.0

//! The rules for writers: where a transfer starts and ends, and when a write fails.

use super::{
    envelope::ANY_READER,
    files::{File, Loss, Role},
    Access, Buffers, Channel, Envelope, Error, Exit, Fifos, FileId, Mark,
};
use crate::stream::{End, Outgoing};

/// The outgoing transfer.
#[derive(Clone, Copy)]
pub(super) struct Transfer {
    number: u64,
    writers: usize,
    /// A writer was killed, so the transfer will end with an abort.
    is_incomplete: bool,
}

impl File {
    #[inline]
    fn envelope(&self) -> Envelope {
        Envelope {
            transfer: self.written_transfer,
            asker: if self.access == Access::Both {
                self.number
            } else {
                0
            },
            addressee: self.addressee,
        }
    }

    /// Whether the file's next message follows on from a transfer whose reader has left. A file that
    /// has read a new request has left that transfer behind.
    fn is_broken(&self) -> bool {
        matches!(self.role, Role::Broken(_)) && !self.has_new_request
    }

    /// The file's reader has left. Several stops for one transfer make only one call fail.
    fn note_stop(&mut self, loss: Loss, needed: Mark) {
        let earlier = match self.role {
            Role::Broken(earlier) => earlier,
            _ => {
                self.needed = Some(needed);
                Loss::None
            }
        };
        if loss > earlier {
            self.unreported = self.unreported.max(loss);
        }
        self.role = Role::Broken(loss.max(earlier));
    }

    /// Whether a call must fail for messages that were dropped, and notes that it has.
    fn take_loss(&mut self) -> bool {
        match core::mem::replace(&mut self.unreported, Loss::None) {
            Loss::None => false,
            Loss::Answers => !self.has_new_request,
            Loss::Messages => true,
        }
    }
}

impl<M: Buffers> Fifos<M> {
    /// Makes the file a writer of the outgoing transfer, and starts one if there is none.
    pub(super) fn join(&mut self, id: FileId) {
        let number = self.next_number();
        let transfer = self.transfer.get_or_insert(Transfer {
            number,
            writers: 0,
            is_incomplete: false,
        });
        transfer.writers += 1;
        let file = &mut self.files[id];
        (file.role, file.written_transfer) = (Role::Writer, transfer.number);
        (file.written_to, file.needed) = (file.addressee, None);
        if file.unreported == Loss::Answers {
            file.unreported = Loss::None;
        }
    }

    /// The receiver has stopped `stream`. That breaks the whole transfer, unless the transfer has
    /// moved on to another addressee.
    pub(super) fn break_pipe(&mut self, stream: Outgoing, used: u64) {
        let is_current = self.outbox.current == Some(stream);
        if is_current {
            self.outbox.end();
        }
        let envelope = self.outbox.part(stream).envelope;
        let loss = match envelope.addressee {
            _ if used >= self.outbox.len_of(stream) => Loss::None,
            0 => Loss::Messages,
            _ => Loss::Answers,
        };
        // Earlier streams have arrived. Later ones may hold more messages of the same files.
        let needed = match is_current {
            true => Mark::START,
            false => self.outbox.newest,
        };
        for file in self.files.iter_mut() {
            let is_hit = file.written_transfer == envelope.transfer
                && (is_current || file.written_to == envelope.addressee);
            if is_hit {
                if let (Role::Writer, Some(transfer)) = (file.role, &mut self.transfer) {
                    transfer.writers -= 1;
                }
                file.note_stop(loss, needed);
            } else if file.number == envelope.asker && loss == Loss::Messages {
                // It has gone on to answer somebody. It may keep writing, but its close must fail.
                file.unreported = loss;
            }
        }
        self.was_stopped = true;
    }
}

impl<M: Buffers> Channel<M> {
    /// The maximum size of a message.
    #[inline]
    pub fn max_message(&self) -> usize {
        self.fifos.outbox.max_message()
    }

    /// One stream is always kept for a transfer's end.
    #[inline]
    pub(super) fn has_free_stream(&self) -> bool {
        self.streams.free() >= 2
    }

    /// Whether a message of `len` bytes, at most [`Self::max_message`], fits now.
    #[inline]
    pub fn has_room(&self, len: usize) -> bool {
        self.fifos.outbox.has_room(len) && self.has_free_stream()
    }

    /// Whether a write to the file fails because its reader has left.
    pub fn is_broken(&self, id: FileId) -> bool {
        self.fifos.files[id].is_broken()
    }

    /// Whether its reader has left without some of the file's messages.
    pub fn has_lost(&self, id: FileId) -> bool {
        let file = &self.fifos.files[id];
        file.is_broken() && file.role != Role::Broken(Loss::None)
    }

    /// Whether [`Self::prepare_write`] has nothing to do, and a commit cannot drop old answers.
    #[inline]
    pub fn is_writer(&self, id: FileId) -> bool {
        let file = &self.fifos.files[id];
        file.role == Role::Writer && file.has_written
    }

    /// Makes the file a writer. Call it before [`Self::commit`], with nothing between the two but
    /// [`Self::has_room`] and [`Self::draft`].
    pub fn prepare_write(&mut self, id: FileId) -> Result<(), Error> {
        let file = &mut self.fifos.files[id];
        if file.role == Role::Writer {
            return Ok(());
        }
        if file.reset_at.is_some() {
            return Err(Error::Reset);
        }
        if file.take_loss() || file.is_broken() || file.is_closed {
            return Err(Error::BrokenPipe);
        }
        self.fifos.join(id);
        Ok(())
    }

    /// The space for up to `len` bytes of the next message, from `offset` on. Check
    /// [`Self::has_room`] first. A draft lasts until the next commit, and can be abandoned.
    #[inline(always)]
    pub fn draft(&mut self, offset: usize, len: usize) -> &mut [u8] {
        self.fifos.outbox.draft(offset, len)
    }

    /// Accepts the drafted message of `len` bytes, which is not 0.
    #[inline(always)]
    pub fn commit(&mut self, id: FileId, len: usize) {
        let (file, outbox) = (&mut self.fifos.files[id], &self.fifos.outbox);
        file.has_new_request = false;
        let envelope = file.envelope();
        let stream = match outbox.current {
            Some(stream) if outbox.envelope == envelope => Some(stream),
            _ => self.switch_stream(id),
        };
        if let Some(stream) = stream {
            self.streams.write(stream, self.fifos.outbox.commit(len));
        }
    }

    /// Continues the transfer in a new stream, with the file's envelope.
    #[cold]
    fn switch_stream(&mut self, id: FileId) -> Option<Outgoing> {
        let file = &mut self.fifos.files[id];
        let (envelope, is_first) = (file.envelope(), !file.has_written);
        if self.streams.free() == 0 {
            return None;
        }
        (file.has_written, file.written_to) = (true, envelope.addressee);
        // Streams are served in the order in which they get work, so the end must come first.
        self.end_stream(End::Continued);
        let stream = self.streams.open(envelope.into())?;
        self.fifos.outbox.start(stream, envelope);
        if is_first {
            // The file must not take an old answer for its own.
            self.settle();
        }
        Some(stream)
    }

    fn end_stream(&mut self, end: End) {
        if let Some(stream) = self.fifos.outbox.end() {
            self.streams.end(stream, end);
        }
    }

    /// Ends the transfer, if a stop has left it without a writer.
    #[cold]
    pub(super) fn end_orphaned_transfer(&mut self) {
        if self.fifos.transfer.take_if(|it| it.writers == 0).is_some() {
            self.end_stream(End::Abort);
        }
    }

    /// Makes the file's transfer end with an abort, although the file stays open.
    pub fn mark_incomplete(&mut self, id: FileId) {
        if let (Role::Writer, Some(transfer)) =
            (self.fifos.files[id].role, &mut self.fifos.transfer)
        {
            transfer.is_incomplete = true;
        }
    }

    /// The writing side of [`Self::close`].
    pub(super) fn stop_writing(&mut self, id: FileId, exit: Exit) -> Option<Mark> {
        let file = &self.fifos.files[id];
        let (was_writer, has_written) = (file.role != Role::Idle, file.has_written);
        let is_duplex = file.access == Access::Both;
        // A file that has read a request owes its asker an end, or the asker would wait for ever.
        let owes_end = !matches!(file.addressee, 0 | ANY_READER)
            && (is_duplex || exit == Exit::Killed)
            && (!was_writer || file.written_to != file.addressee);
        if file.reset_at.is_some() {
            return file.needed;
        }
        if file.role != Role::Writer {
            if !owes_end || self.fifos.transfer.is_some() {
                return was_writer.then(|| self.await_acknowledgement());
            }
            self.fifos.join(id);
        }
        self.fifos.files[id].role = Role::Idle;

        let transfer = self.fifos.transfer.as_mut()?;
        transfer.writers -= 1;
        let is_last = transfer.writers == 0;
        transfer.is_incomplete |= exit == Exit::Killed && (is_last || has_written);
        if is_last {
            let end = match transfer.is_incomplete {
                true => End::Abort,
                false => End::Clean,
            };
            self.fifos.transfer = None;
            if owes_end || self.fifos.outbox.current.is_none() {
                self.switch_stream(id);
            }
            self.end_stream(end);
        }
        was_writer.then(|| self.await_acknowledgement())
    }

    /// Asks the peer to acknowledge all that was written without delay, because a user is about to
    /// wait. Returns how much that is.
    pub fn await_acknowledgement(&mut self) -> Mark {
        self.fifos.awaited = self.fifos.outbox.newest;
        self.fifos.awaited
    }

    /// Whether the peer has acknowledged up to `mark`.
    ///
    /// It fails if messages of this file were dropped, unless an earlier call has reported that.
    pub fn is_delivered(&mut self, id: FileId, mark: Mark) -> Result<bool, Error> {
        let file = &mut self.fifos.files[id];
        if file.take_loss() {
            return Err(Error::BrokenPipe);
        }
        let delivered = match file.reset_at {
            Some(_) => file.delivered_at_reset,
            None => self.fifos.outbox.oldest,
        };
        let is_reached = |mark: Mark| delivered.has_reached(&mark);
        match is_reached(mark) || file.needed.is_some_and(is_reached) {
            false if file.reset_at.is_some() => Err(Error::Reset),
            is_delivered => Ok(is_delivered),
        }
    }

    /// Whether a stop has arrived since the last call. Writers that wait must then look again.
    #[inline]
    pub fn take_stop(&mut self) -> bool {
        core::mem::take(&mut self.fifos.was_stopped)
    }
}
