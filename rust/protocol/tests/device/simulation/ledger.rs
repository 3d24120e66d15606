// SPDX-License-Identifier: GPL-2.0

//! A record of what the programs have written, and of what became of their files. It knows nothing of
//! streams. [`super::rules`] judges each result of a call by it.

use tandem_protocol::channel::{Access, Exit};

/// The shortest message: it must hold its own index.
pub const SHORTEST: usize = 2;

/// Whom a message is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Audience {
    Everybody,
    /// It answers the file with this index.
    Asker(usize),
    /// It answers a request that had already ended cleanly.
    Unclaimed,
}

#[derive(Debug)]
pub struct Message {
    pub len: usize,
    pub author: usize,
    pub transfer: usize,
    pub audience: Audience,
    /// The last message that its author had read.
    pub follows: Option<usize>,
    pub has_arrived: bool,
    /// A reset or a reload has destroyed it.
    pub is_lost: bool,
    pub bytes_read: usize,
}

#[derive(Debug, Default)]
pub struct Transfer {
    pub side: usize,
    pub messages: Vec<usize>,
    /// Its last writer, once that has left.
    pub closed_by: Option<usize>,
    /// One of its writers was killed or reset, or the last have lost their reader.
    pub is_incomplete: bool,
    /// The last readable file was closed in its middle.
    pub is_abandoned: bool,
}

#[derive(Debug)]
pub struct File {
    pub side: usize,
    pub access: Access,
    /// How it was closed, and how many files had been opened by then.
    pub closed: Option<(Exit, usize)>,
    pub is_reset: bool,
    pub has_failed: bool,
    /// The transfer that it last joined, and whether it still holds that open.
    pub transfer: Option<usize>,
    pub is_writer: bool,
    pub has_written: bool,
    pub audience: Audience,
    pub last_read: Option<usize>,
    /// The first message that it has read since the last end.
    pub first_read: Option<usize>,
    /// It has read part of `last_read`.
    pub is_inside_message: bool,
}

#[derive(Debug, Default)]
pub struct Ledger {
    pub files: Vec<File>,
    pub transfers: Vec<Transfer>,
    pub messages: Vec<Message>,
    /// For each side: the outgoing transfer, and the incoming one of which something was read.
    pub writing: [Option<usize>; 2],
    pub begun: [Option<usize>; 2],
    /// For each side: the last message that was read there.
    pub last_read: [Option<usize>; 2],
}

pub fn content(index: usize, len: usize) -> Vec<u8> {
    let mut bytes: Vec<_> = (0..len).map(|at| (index * 37 + at % 251) as u8).collect();
    bytes[..SHORTEST].copy_from_slice(&u16::try_from(index).unwrap().to_le_bytes());
    bytes
}

impl Ledger {
    /// The index of the message that `bytes` is. Panics if nobody has written it.
    pub fn identify(&self, bytes: &[u8]) -> usize {
        let index = bytes
            .first_chunk()
            .map(|it| usize::from(u16::from_le_bytes(*it)));
        let is_real = |&index: &usize| {
            self.messages
                .get(index)
                .is_some_and(|it| content(index, it.len) == bytes)
        };
        index
            .filter(is_real)
            .expect("these bytes are no whole message")
    }

    pub fn sender_of(&self, message: &Message) -> usize {
        self.files[message.author].side
    }

    pub fn open(&mut self, side: usize, access: Access) -> usize {
        self.files.push(File {
            side,
            access,
            closed: None,
            is_reset: false,
            has_failed: false,
            transfer: None,
            is_writer: false,
            has_written: false,
            audience: Audience::Everybody,
            last_read: None,
            first_read: None,
            is_inside_message: false,
        });
        let file = self.files.len() - 1;
        if access == Access::Write {
            self.join(file);
        }
        file
    }

    pub fn join(&mut self, file: usize) {
        let side = self.files[file].side;
        let transfer = *self.writing[side].get_or_insert_with(|| {
            self.transfers.push(Transfer {
                side,
                ..Transfer::default()
            });
            self.transfers.len() - 1
        });
        (self.files[file].transfer, self.files[file].is_writer) = (Some(transfer), true);
    }

    /// The file is no writer any more.
    pub fn leave(&mut self, file: usize, is_incomplete: bool) {
        let side = self.files[file].side;
        if !std::mem::take(&mut self.files[file].is_writer) {
            return;
        }
        let transfer = &mut self.transfers[self.writing[side].unwrap()];
        transfer.is_incomplete |= is_incomplete;
        if !self.files.iter().any(|it| it.side == side && it.is_writer) {
            (transfer.closed_by, self.writing[side]) = (Some(file), None);
        }
    }

    /// The file's reader has left. Other writers may still finish the transfer for other readers.
    pub fn break_pipe(&mut self, file: usize) {
        if let (true, Some(index)) = (self.files[file].is_writer, self.files[file].transfer) {
            self.leave(file, false);
            self.transfers[index].is_incomplete |= self.transfers[index].closed_by.is_some();
        }
    }

    /// Returns the bytes of a new message.
    pub fn write(&mut self, author: usize, len: usize) -> Vec<u8> {
        let (file, index) = (&mut self.files[author], self.messages.len());
        let transfer = file.transfer.unwrap();
        file.has_written = true;
        self.transfers[transfer].messages.push(index);
        self.messages.push(Message {
            len,
            author,
            transfer,
            audience: file.audience,
            follows: file.last_read,
            has_arrived: false,
            is_lost: false,
            bytes_read: 0,
        });
        content(index, len)
    }

    pub fn close(&mut self, index: usize, exit: Exit) {
        let file = &self.files[index];
        let has_started = file.has_written || file.access == Access::Write;
        self.leave(index, exit == Exit::Killed && has_started);
        self.files[index].closed = Some((exit, self.files.len()));
        let side = self.files[index].side;
        let can_read = |it: &File| it.closed.is_none() && it.access != Access::Write;
        if !self.files.iter().any(|it| it.side == side && can_read(it)) {
            if let Some(transfer) = self.begun[side].take() {
                self.transfers[transfer].is_abandoned = true;
            }
        }
    }

    /// With `is_reload`, what has arrived at `side` is lost too.
    pub fn reset(&mut self, side: usize, is_reload: bool) {
        for file in 0..self.files.len() {
            if self.files[file].side == side {
                self.leave(file, true);
                self.files[file].is_reset = true;
            }
        }
        for message in &mut self.messages {
            message.is_lost |= match self.files[message.author].side == side {
                true => !message.has_arrived,
                false => message.has_arrived && is_reload,
            };
        }
    }
}
