// SPDX-License-Identifier: GPL-2.0

//! What must hold for any programs. Each function judges one result of a call.

use super::ledger::{content, Audience, Ledger, Message};
use tandem_protocol::channel::{Access, Error, Exit};

impl Ledger {
    fn is_asker_gone(&self, message: &Message) -> bool {
        match message.audience {
            Audience::Everybody => false,
            Audience::Asker(it) => self.files[it].closed.is_some() || self.files[it].is_reset,
            Audience::Unclaimed => true,
        }
    }

    fn is_abandoned(&self, message: &Message) -> bool {
        let is_answer = matches!(message.audience, Audience::Asker(_));
        !is_answer && self.transfers[message.transfer].is_abandoned
    }

    fn may_read(&self, reader: usize, message: &Message) -> bool {
        let has_written = self.files[reader].has_written;
        match message.audience {
            Audience::Everybody => true,
            Audience::Unclaimed => !has_written,
            Audience::Asker(asker) => self.files[asker]
                .closed
                .is_none_or(|(exit, files)| exit == Exit::Clean && reader < files && !has_written),
        }
    }

    /// `rest` is all that is left of the message that `reader` is offered. Returns that message.
    pub fn judge_offer(&self, reader: usize, rest: &[u8]) -> usize {
        let file = &self.files[reader];
        if let Some(index) = file.last_read.filter(|_| file.is_inside_message) {
            let message = &self.messages[index];
            let expected = &content(index, message.len)[message.bytes_read..];
            assert!(rest == expected, "the rest of message {index} is wrong");
            return index;
        }
        let index = self.identify(rest);
        let message = &self.messages[index];
        let next = self.last_read[file.side].map_or(0, |it| it + 1);
        assert!(index >= next, "message {index} is repeated or late");
        assert!(
            self.may_read(reader, message),
            "file {reader} got another's answer: {message:?}"
        );
        assert!(
            !self.is_abandoned(message),
            "file {reader} got the rest of a transfer: {message:?}"
        );
        for skipped in &self.messages[next..index] {
            assert!(
                self.sender_of(skipped) == file.side || self.may_vanish(skipped),
                "skipped: {skipped:?}"
            );
        }
        if let (Some(first), false) = (file.first_read, file.has_written) {
            assert_eq!(
                self.messages[first].transfer, message.transfer,
                "two transfers ran together"
            );
        }
        index
    }

    pub fn may_vanish(&self, message: &Message) -> bool {
        message.is_lost || self.is_asker_gone(message) || self.is_abandoned(message)
    }

    /// `reader` has taken `len` bytes of the message that it was offered.
    pub fn read(&mut self, reader: usize, index: usize, len: usize) {
        let message = &mut self.messages[index];
        let is_from_asker = self.files[message.author].access == Access::Both;
        let file = &mut self.files[reader];
        message.bytes_read += len;
        file.is_inside_message = message.bytes_read < message.len;
        file.first_read.get_or_insert(index);
        (file.last_read, self.last_read[file.side]) = (Some(index), Some(index));
        let is_answer = matches!(message.audience, Audience::Asker(_));
        file.audience = match is_from_asker && !is_answer {
            true => Audience::Asker(message.author),
            false => Audience::Everybody,
        };
        if !is_answer {
            self.begun[file.side] = Some(message.transfer);
        }
    }

    pub fn judge_end(&mut self, reader: usize, result: Result<(), Error>) {
        let file = &self.files[reader];
        assert!(!file.is_inside_message, "an end inside a message");
        if let (Ok(()), Some(first)) = (result, file.first_read) {
            // A file that has written may have moved on from a transfer that was not for it.
            let start = if file.has_written {
                file.last_read.unwrap()
            } else {
                first
            };
            let transfer = &self.transfers[self.messages[start].transfer];
            let mut rest = transfer
                .messages
                .iter()
                .filter(|&&it| it >= start)
                .map(|&it| &self.messages[it]);
            let is_done = |it: &Message| {
                it.bytes_read == it.len || (file.has_written && self.is_asker_gone(it))
            };
            assert!(
                rest.all(is_done),
                "file {reader} got a clean end too early: {transfer:?}"
            );
            assert!(
                transfer.closed_by.is_some() && !transfer.is_incomplete,
                "file {reader} got a clean end of {transfer:?}"
            );
        }
        let audience = file.audience;
        let last_written = self.messages.iter().rfind(|it| it.author == reader);
        let is_answered = last_written.is_some_and(|it| it.audience == audience);
        let file = &mut self.files[reader];
        if result.is_ok() && audience != Audience::Everybody && !is_answered {
            file.audience = Audience::Unclaimed;
        }
        (file.first_read, self.begun[file.side]) = (None, None);
    }

    /// A close or an fsync has succeeded.
    pub fn judge_delivery(&self, writer: usize) {
        for message in self.messages.iter().filter(|it| it.author == writer) {
            let is_excused = self.files[writer].has_failed || self.is_asker_gone(message);
            assert!(
                message.has_arrived || is_excused,
                "success without {message:?}"
            );
        }
    }

    /// A write has failed or, with `means_loss`, a close or an fsync.
    pub fn judge_failure(&mut self, writer: usize, error: Error, means_loss: bool) {
        let file = &self.files[writer];
        let is_justified = match error {
            Error::Reset => file.is_reset,
            Error::BrokenPipe => {
                let is_related =
                    |it: &&Message| it.author == writer || Some(it.transfer) == file.transfer;
                let mut messages = self.messages.iter().filter(is_related);
                messages.any(|it| {
                    (self.is_asker_gone(it) || self.is_abandoned(it))
                        && (it.bytes_read < it.len || !means_loss)
                })
            }
            _ => false,
        };
        assert!(
            is_justified,
            "file {writer} failed with {error:?}: {file:?}"
        );
        self.files[writer].has_failed = true;
    }
}
