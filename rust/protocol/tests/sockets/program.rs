// SPDX-License-Identifier: GPL-2.0

//! A program with a reader and a writer on one socket. After "would block", each sleeps until woken.

use crate::{
    common::{Dice, Seed},
    node::{Pair, Socket},
};
use tandem_protocol::{
    check::pattern,
    socket::{Kind, ShortRead, State, MAX_BUFFER, MIN_BUFFER},
    wire::{segment::WORD, MAX_MESSAGE},
};

/// `len` bytes that no other `name` or `offset` has.
pub fn content(name: usize, offset: usize, len: usize) -> Vec<u8> {
    let skipped = offset % WORD;
    let mut bytes = vec![0; skipped + len];
    pattern::fill(name as u64, offset - skipped, &mut bytes);
    bytes.split_off(skipped)
}

/// What the other end of the connection checks its reads against.
#[derive(Default)]
pub struct Diary {
    /// The length of each record, and their sum.
    pub records: Vec<usize>,
    pub written: usize,
    pub has_ended: bool,
    /// It has done something that may reset the connection.
    pub is_rough: bool,
    pub peer: Option<usize>,
}

pub struct Program {
    pub socket: Socket,
    /// The index of its diary. It also selects the bytes that it writes.
    pub name: usize,
    has_messages: bool,
    /// `SO_SNDBUF`, `SO_RCVBUF` and `SO_RCVLOWAT`.
    limits: [usize; 2],
    pub low_water: usize,
    /// How many more records it writes, and the longest.
    pub quota: usize,
    longest: usize,
    /// The length of the record that it is drafting, and how much of it is copied.
    draft: Option<(usize, usize)>,
    pub read: usize,
    messages_read: usize,
    /// It has aborted the connection itself, so it gets no error.
    pub has_aborted: bool,
    pub is_lingering: bool,
}

impl Program {
    pub fn new(dice: &mut Seed, socket: Socket, name: usize, kind: Kind) -> Self {
        let (quota, longest) = match dice.roll(40) {
            0 => (3, MAX_MESSAGE),
            _ => dice.pick(&[(0, 0), (300, 20), (30, 5000), (8, 40_000)]),
        };
        Self {
            socket,
            name,
            has_messages: kind == Kind::SeqPacket,
            limits: [(); 2].map(|()| dice.pick(&[2304, MIN_BUFFER, 50_001, 2 * MAX_BUFFER])),
            low_water: dice.pick(&[1, 1, 1, 100, MIN_BUFFER, 70_000, usize::MAX]),
            quota,
            longest,
            draft: None,
            read: 0,
            messages_read: 0,
            has_aborted: false,
            is_lingering: false,
        }
    }

    /// Takes one step of a write, between which the kernel drops its lock. Returns whether it could.
    pub fn write(&mut self, dice: &mut Seed, pair: &mut Pair, diary: &mut Diary) -> bool {
        let (socket, sleeps) = (&self.socket, &self.socket.account.writer_sleeps);
        if self.quota == 0 || sleeps.get() {
            return false;
        }
        if pair.get(socket).is_write_shut() {
            self.stop_writing(pair);
            return true;
        }
        let Some((len, copied)) = self.draft.take() else {
            let len = dice.between(usize::from(!self.has_messages), self.longest);
            if dice.roll(2) == 0 && self.write_short(dice, pair, diary, len) {
                return true;
            }
            let (socket, sleeps) = (&self.socket, &self.socket.account.writer_sleeps);
            let must_wait = pair.get(socket).is_asking()
                || (dice.roll(4) == 0 && !pair.at(socket).poll_room(socket.id, self.limits[0]));
            match (!must_wait).then(|| pair.room(socket, len, self.limits[0])) {
                None | Some(Ok(None)) => sleeps.set(true),
                Some(Ok(Some(len))) => self.draft = Some((len, 0)),
                Some(Err(_)) => self.quota -= 1,
            }
            return true;
        };
        let slice = (len - copied).min(dice.pick(&[1000, 32 << 10, len]));
        // A page fault can cut the copy short, and a bad address ends the call.
        let has_faulted = dice.roll(8) == 0;
        let valid = if has_faulted {
            dice.roll(slice + 1)
        } else {
            slice
        };
        let bytes = content(self.name, diary.written + copied, valid);
        let added = pair.draft(socket, slice, &bytes);
        let copied = copied + added.unwrap_or(None).unwrap_or(0);
        let is_whole = matches!(added, Ok(Some(_))) && copied == len;
        if !(is_whole || added.is_err() || (has_faulted && dice.roll(8) == 0)) {
            self.draft = Some((len, copied));
            return true;
        }
        if is_whole || (copied != 0 && !self.has_messages) {
            pair.at(socket).commit(socket.id);
            diary.records.push(copied);
            diary.written += copied;
        } else {
            pair.at(socket).discard_draft(socket.id);
        }
        self.quota -= 1;
        true
    }

    /// Returns whether it has written `len` bytes in one step.
    fn write_short(
        &mut self,
        dice: &mut Seed,
        pair: &mut Pair,
        diary: &mut Diary,
        len: usize,
    ) -> bool {
        let fill = |record: &mut [u8]| {
            record.copy_from_slice(&content(self.name, diary.written, len));
            dice.roll(8) != 0
        };
        let written =
            (pair.at(&self.socket)).write_short(self.socket.id, len, self.limits[0], fill);
        if written.is_some() {
            diary.records.push(len);
            (diary.written, self.quota) = (diary.written + len, self.quota - 1);
        }
        written.is_some()
    }

    /// Returns whether it has read in one step, or has gone to sleep.
    fn read_short(&mut self, dice: &mut Seed, pair: &mut Pair, diaries: &[Diary]) -> bool {
        let (room, mut bytes) = (dice.pick(&[1, 700, 5000]), Vec::new());
        let take = |piece: &[u8]| {
            bytes = piece.to_vec();
            dice.roll(8) != 0
        };
        let (socket, lengths) = (&self.socket, (room.min(self.low_water), room));
        match pair
            .at(socket)
            .read_short(socket.id, lengths, self.limits[1], take)
        {
            ShortRead::Declined => return false,
            ShortRead::Empty => socket.account.reader_sleeps.set(self.low_water == 1),
            ShortRead::Done { len, .. } => {
                let peer = diaries[self.name].peer.unwrap();
                assert!(bytes == content(peer, self.read, len), "wrong bytes");
                match self.has_messages {
                    true => assert_eq!(len, diaries[peer].records[self.messages_read]),
                    false => assert!((lengths.0..=room).contains(&len)),
                }
                (self.read, self.messages_read) = (self.read + len, self.messages_read + 1);
            }
        }
        true
    }

    pub fn stop_writing(&mut self, pair: &mut Pair) {
        pair.at(&self.socket).discard_draft(self.socket.id);
        (self.quota, self.draft) = (0, None);
    }

    /// Reads or peeks once, and verifies the bytes. Returns whether it was awake.
    pub fn read(&mut self, dice: &mut Seed, pair: &mut Pair, diaries: &[Diary]) -> bool {
        if self.socket.account.reader_sleeps.get() || self.is_lingering {
            return false;
        }
        if dice.roll(2) == 0 && self.read_short(dice, pair, diaries) {
            return true;
        }
        let (socket, sleeps) = (&self.socket, &self.socket.account.reader_sleeps);
        if !self.can_read(pair) {
            pair.at(socket).want(socket.id, self.low_water);
            sleeps.set(true);
            return true;
        }
        let (peer, len) = (
            diaries[self.name].peer.unwrap(),
            dice.pick(&[1, 700, 5000, usize::MAX]),
        );
        let (next, bytes) = (
            pair.get(socket).peek().unwrap(),
            pair.peek(socket, len).unwrap(),
        );
        assert!(
            bytes == content(peer, self.read, bytes.len()),
            "wrong bytes"
        );
        assert!(self.read + pair.get(socket).unread() <= diaries[peer].written);
        assert!(!self.has_messages || next == diaries[peer].records[self.messages_read]);
        if dice.roll(8) != 0 {
            pair.at(socket)
                .consume(socket.id, bytes.len(), self.limits[1]);
            self.read += if self.has_messages { next } else { bytes.len() };
            self.messages_read += 1;
        }
        true
    }

    fn can_read(&self, pair: &Pair) -> bool {
        let it = pair.get(&self.socket);
        it.is_readable(if it.is_read_shut() { 1 } else { self.low_water })
    }

    /// Checks what must hold after every event.
    pub fn check(&self, pair: &Pair, diaries: &[Diary]) {
        let (it, account) = (pair.get(&self.socket), &self.socket.account);
        let (diary, error) = (&diaries[self.name], account.error.get());
        let peer = diary.peer.map(|peer| &diaries[peer]);
        assert!(
            error.is_none() || diary.is_rough || peer.unwrap().is_rough,
            "{error:?}"
        );
        if self.is_lingering {
            return assert!(
                !(account.writer_sleeps.get() && it.is_delivered()),
                "lost wake-up"
            );
        }
        assert!(
            !(account.reader_sleeps.get() && self.can_read(pair)),
            "lost wake-up"
        );
        assert!(
            !(account.writer_sleeps.get() && it.is_write_shut()),
            "lost wake-up"
        );
        if it.is_peer_done() {
            let peer = peer.unwrap();
            assert!(
                peer.has_ended && self.read + it.unread() == peer.written,
                "a false end"
            );
            let lacks_messages = self.has_messages && self.messages_read < peer.records.len();
            assert!(!lacks_messages || it.peek().is_some(), "a false end");
        } else if it.state() == State::Closed && account.is_attached.get() {
            assert!(
                error.is_some() || self.has_aborted,
                "a reset looks like an end"
            );
        }
    }
}
