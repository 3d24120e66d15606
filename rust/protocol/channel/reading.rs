// SPDX-License-Identifier: GPL-2.0

//! The rules for readers: who gets a stream, and what is dropped because nobody may get it.

use super::{
    envelope::ANY_READER,
    inbox::{Ending, Item},
    ring::PREFIX,
    Access, Backlog, Buffers, Channel, Envelope, Error, Exit, Fifos, FileId,
};

/// What a reader gets next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    /// This many bytes: a message, or the rest of one.
    Bytes(usize),
    /// The end of a transfer, which may be an error.
    End,
}

/// Why messages were dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// The reader left before the end of a transfer.
    ReaderLeft,
    /// The reader left inside a message, and the transfer lives on.
    ReaderLeftMessage,
    /// They answer an asker that has gone.
    AskerLeft,
    /// The peer's reader left, so they were not sent.
    PeerLeft,
}

/// What this end has dropped.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Dropped {
    /// How many transfers have lost messages here.
    pub transfers: u64,
    /// The sum of the messages' lengths.
    pub bytes: u64,
    /// The cause and the bytes of the drops that are not logged yet.
    news: Option<(Cause, u64)>,
}

impl Dropped {
    fn count(&mut self, cause: Cause, bytes: u64, is_first: bool) {
        self.bytes += bytes;
        if is_first {
            self.transfers += 1;
            self.news.get_or_insert((cause, 0));
        }
        self.news.iter_mut().for_each(|news| news.1 += bytes);
    }

    pub(super) fn count_unsent(&mut self, unsent: Backlog) {
        if unsent.messages != 0 {
            self.count(Cause::PeerLeft, unsent.bytes, true);
        }
    }
}

/// The stream at the head of the inbox, and who reads it.
#[derive(Default)]
pub(super) struct Head {
    envelope: Envelope,
    /// The position of its first message.
    start: u64,
    /// Its rest is being dropped.
    is_unwanted: bool,
    /// The transfer and addressee that were last counted in [`Dropped::transfers`].
    counted: (u64, u64),
    /// The file that reads.
    reader: Option<FileId>,
    /// The reader has dropped the caller's lock while it copies the oldest message.
    is_pinned: bool,
    /// The last transfer of which anything but answers was read, and the last that was left so.
    begun: u64,
    abandoned: u64,
}

impl<M: Buffers> Fifos<M> {
    fn is_asker(&self, number: u64) -> bool {
        let mut files = self.files.iter();
        files.any(|file| file.number == number && file.is_asker())
    }

    /// Whether anybody may still read the stream at the head.
    fn is_wanted(&self) -> bool {
        let (envelope, addressee) = (&self.head.envelope, self.head.envelope.addressee);
        if !envelope.is_answer() && envelope.transfer == self.head.abandoned {
            return false;
        }
        if addressee == 0 || self.is_asker(addressee) {
            return true;
        }
        match self.head.reader {
            Some(reader) => self.files[reader].inherits(addressee),
            // An asker is about to read, and the stream would stand before its own answer.
            None if self.files.iter().any(|file| file.is_asker()) => false,
            None => addressee == ANY_READER || self.files.iter().any(|it| it.inherits(addressee)),
        }
    }

    /// Whether the end at the head goes to a reader.
    fn is_end_wanted(&self, ending: Ending) -> bool {
        let (head, envelope) = (&self.head, &self.head.envelope);
        let reader = head.reader.map(|reader| &self.files[reader]);
        let after = self.inbox.position() + PREFIX;
        match reader {
            // It fails at this point anyway.
            Some(file) if ending == Ending::Reset && file.reset_at == Some(after) => false,
            // It would otherwise take the next transfer for more of this one.
            Some(file) if file.reading.transfer == envelope.transfer && !file.has_written => true,
            _ if head.is_unwanted => false,
            _ if envelope.addressee == 0 || self.inbox.position() != head.start => true,
            // An answer without messages only tells its asker not to wait.
            Some(file) => {
                file.number == envelope.addressee || file.reading.transfer == envelope.transfer
            }
            None => self.is_asker(envelope.addressee),
        }
    }

    fn drop_end(&mut self, ending: Ending) {
        if let (Some(reader), false) = (self.head.reader, ending == Ending::Clean) {
            // A later end must not pass for the clean end of this transfer.
            let reader = &mut self.files[reader];
            reader.has_gap |= reader.reading.transfer == self.head.envelope.transfer;
        }
        self.inbox.take_end();
    }

    fn drop_bytes(&mut self, cause: Cause, len: usize) {
        let envelope = self.head.envelope;
        let stream = (envelope.transfer, envelope.addressee);
        let is_first = core::mem::replace(&mut self.head.counted, stream) != stream;
        self.dropped.count(cause, len as u64, is_first);
        self.inbox.take_bytes(len);
    }
}

impl<M: Buffers> Channel<M> {
    /// Settles after an arrival or a read. Neither changes who wants the stream at the head.
    #[inline(always)]
    pub(super) fn settle_if_needed(&mut self) {
        let is_plain = matches!(self.fifos.inbox.peek(), None | Some(Item::Bytes(_)));
        if !is_plain || self.fifos.head.is_unwanted {
            self.settle();
        }
    }

    /// Removes everything from the head of the inbox that no reader may get.
    #[cold]
    pub(super) fn settle(&mut self) {
        let fifos = &mut self.fifos;
        while !fifos.head.is_pinned && !fifos.inbox.is_inside_message() {
            let position = fifos.inbox.position();
            let is_over =
                |it: &mut FileId| fifos.files[*it].reset_at.is_some_and(|at| at <= position);
            fifos.head.reader.take_if(is_over);
            if !fifos.head.is_unwanted && !fifos.is_wanted() {
                fifos.head.is_unwanted = true;
                if let Some(stream) = fifos.inbox.arriving(fifos.head.start) {
                    self.streams.stop(stream, position - fifos.head.start);
                }
            }
            match fifos.inbox.peek() {
                Some(Item::Envelope) => {
                    fifos.head.envelope = fifos.inbox.take_envelope();
                    (fifos.head.start, fifos.head.is_unwanted) = (fifos.inbox.position(), false);
                }
                Some(Item::Bytes(len)) if fifos.head.is_unwanted => {
                    let envelope = fifos.head.envelope;
                    if let Some(reader) = fifos.head.reader {
                        let reader = &mut fifos.files[reader];
                        reader.has_gap |=
                            reader.reading.transfer == envelope.transfer && !reader.has_written;
                    }
                    let cause =
                        match envelope.is_answer() || envelope.transfer != fifos.head.abandoned {
                            true => Cause::AskerLeft,
                            false => Cause::ReaderLeft,
                        };
                    fifos.drop_bytes(cause, len);
                }
                Some(Item::End(ending)) if !fifos.is_end_wanted(ending) => fifos.drop_end(ending),
                _ => break,
            }
        }
    }

    /// What the reader would get next, if anything. It does not ask whose turn it is.
    #[inline]
    pub fn peek(&self) -> Option<Next> {
        match self.fifos.inbox.peek()? {
            Item::Bytes(len) => Some(Next::Bytes(len)),
            _ => Some(Next::End),
        }
    }

    /// The same, but nothing if that has arrived after a reset which the file has seen.
    pub fn peek_for(&self, id: FileId) -> Option<Next> {
        let (file, position) = (&self.fifos.files[id], self.fifos.inbox.position());
        self.peek()
            .filter(|_| file.reset_at.is_none_or(|at| position < at))
    }

    /// Whether the file is the one that reads.
    #[inline]
    pub fn is_reader(&self, id: FileId) -> bool {
        self.fifos.head.reader == Some(id)
    }

    /// Makes the file the reader, and returns what it gets next, if anything.
    #[inline(always)]
    pub fn prepare_read(&mut self, id: FileId) -> Result<Option<Next>, Error> {
        if !self.is_reader(id) {
            self.start_reading(id)?;
        }
        Ok(self.peek())
    }

    #[cold]
    fn start_reading(&mut self, id: FileId) -> Result<(), Error> {
        let fifos = &mut self.fifos;
        let (file, position) = (&fifos.files[id], fifos.inbox.position());
        if file.is_closed || file.reset_at.is_some_and(|at| at <= position) {
            return Err(Error::Reset);
        }
        if fifos.head.reader.is_some() {
            return Err(if file.reset_at.is_some() {
                Error::Reset
            } else {
                Error::Busy
            });
        }
        fifos.head.reader = Some(id);
        self.settle();
        self.fifos.head.reader.map(drop).ok_or(Error::Reset)
    }

    /// Up to `len` of the bytes that [`Self::prepare_read`] counted, from `offset` on.
    #[inline]
    pub fn bytes(&self, offset: usize, len: usize) -> &[u8] {
        self.fifos.inbox.bytes(offset, len)
    }

    /// Keeps those bytes where they are until [`Self::unpin`], whatever else happens.
    pub fn pin(&mut self) {
        self.fifos.head.is_pinned = true;
    }

    /// Whether a read has pinned the oldest message.
    #[inline]
    pub fn is_pinned(&self) -> bool {
        self.fifos.head.is_pinned
    }

    /// Ends [`Self::pin`], and consumes `len` of the bytes.
    pub fn unpin(&mut self, id: FileId, len: usize) {
        self.fifos.head.is_pinned = false;
        if len != 0 {
            self.consume(id, len);
        }
        self.settle();
    }

    /// Removes `len` of the bytes that [`Self::prepare_read`] counted. `len` is not 0.
    ///
    /// Returns whether that may have made a frame due.
    #[inline(always)]
    pub fn consume(&mut self, id: FileId, len: usize) -> bool {
        let Fifos {
            files, head, inbox, ..
        } = &mut self.fifos;
        let (file, envelope) = (&mut files[id], &head.envelope);
        if file.reading != *envelope {
            file.has_gap &= file.reading.transfer == envelope.transfer;
            file.reading = *envelope;
            // An answer is no request. What follows it goes to whoever reads, such as a restarted server.
            (file.addressee, file.has_new_request) = match envelope.is_answer() {
                true => (0, false),
                false => (envelope.asker, true),
            };
        }
        if !envelope.is_answer() {
            head.begun = envelope.transfer;
        }
        // Settling waits for the end of a message.
        let is_unsettled = inbox.is_inside_message() || file.reset_at.is_some();
        inbox.take_bytes(len);
        if is_unsettled || !matches!(inbox.peek(), None | Some(Item::Bytes(_))) {
            self.settle();
            return true;
        }
        self.streams.is_update_due(&self.fifos)
    }

    /// Removes the end that [`Self::prepare_read`] announced. It fails unless the reader has got the
    /// whole transfer.
    pub fn consume_end(&mut self, id: FileId) -> Result<(), Error> {
        let fifos = &mut self.fifos;
        let Some(Item::End(ending)) = fifos.inbox.peek() else {
            return Ok(());
        };
        let file = &mut fifos.files[id];
        let has_gap = core::mem::take(&mut file.has_gap);
        // An asker that closes in good order without an answer may have wanted none.
        let is_unanswered = !file.has_written || file.written_to != file.addressee;
        if ending == Ending::Clean && !has_gap && file.addressee != 0 && is_unanswered {
            file.addressee = ANY_READER;
        }
        (file.reading, fifos.head.begun) = (Envelope::NONE, 0);
        fifos.inbox.take_end();
        self.settle();
        match ending {
            Ending::Clean if !has_gap => Ok(()),
            Ending::Reset => Err(Error::Reset),
            _ => Err(Error::Aborted),
        }
    }

    /// Drops the rest of a message of which the file has read a part.
    pub fn skip_rest_of_message(&mut self, id: FileId) {
        let fifos = &mut self.fifos;
        if fifos.head.reader != Some(id) || fifos.head.is_pinned {
            return;
        }
        if let (true, Some(Item::Bytes(len))) =
            (fifos.inbox.is_inside_message(), fifos.inbox.peek())
        {
            fifos.drop_bytes(Cause::ReaderLeftMessage, len);
            self.settle();
        }
    }

    /// The reading side of [`Self::close`].
    pub(super) fn stop_reading(&mut self, id: FileId, exit: Exit) {
        let fifos = &mut self.fifos;
        let file = fifos.files[id].clone();
        if file.access == Access::Write {
            return;
        }
        if file.has_written {
            fifos.files.bequeath(file.number, exit);
        }
        let is_last = !fifos.files.iter().any(|it| it.can_read());
        if is_last {
            fifos.head.abandoned = fifos.head.begun;
        }
        if fifos.head.reader.take_if(|reader| *reader == id).is_some() {
            if let (true, Some(Item::Bytes(len))) =
                (fifos.inbox.is_inside_message(), fifos.inbox.peek())
            {
                // The stop must say that this message was not used.
                let is_unwanted = !fifos.is_wanted();
                if let Some(stream) = fifos
                    .inbox
                    .arriving(fifos.head.start)
                    .filter(|_| is_unwanted)
                {
                    let used = fifos.inbox.position() - fifos.head.start;
                    self.streams.stop(stream, used);
                }
                let cause = match is_unwanted {
                    true => Cause::ReaderLeft,
                    false => Cause::ReaderLeftMessage,
                };
                fifos.drop_bytes(cause, len);
            }
        }
        self.settle();
    }

    /// What this end has dropped so far.
    pub fn dropped(&self) -> Dropped {
        self.fifos.dropped
    }

    /// If a transfer has started to lose messages since the last call: why, and how many bytes so far.
    #[inline]
    pub fn take_drop(&mut self) -> Option<(Cause, u64)> {
        self.fifos.dropped.news.take()
    }
}
