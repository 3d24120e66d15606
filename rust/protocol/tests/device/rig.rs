// SPDX-License-Identifier: GPL-2.0

//! Scripted calls on two connected ends. Frames travel only in [`Rig::deliver`].

use crate::{
    common::{Heap, Seed},
    simulation::{
        network::{commit, copy, Network},
        SMALL_BUFFER,
    },
};
use tandem_protocol::channel::{Access, Channel, Error, Exit, FileId, Mark, Next};

/// The side of the writers and clients, and that of the readers and servers.
pub const NEAR: usize = 0;
pub const FAR: usize = 1;

#[derive(Clone, Copy)]
pub struct File(pub usize, pub FileId);

pub struct Rig {
    pub network: Network,
}

impl Rig {
    pub fn new() -> Self {
        Self::with_buffer(SMALL_BUFFER)
    }

    pub fn with_buffer(buffer: usize) -> Self {
        let mut rig = Self {
            network: Network::new(buffer),
        };
        rig.connect();
        rig
    }

    pub fn connect(&mut self) {
        self.network.connect(&mut Seed(0));
        self.deliver();
    }

    pub fn channel(&mut self, side: usize) -> &mut Channel<Heap> {
        &mut self.network.ends[side].channel
    }

    /// Runs the connection until it is idle.
    pub fn deliver(&mut self) {
        let network = &mut self.network;
        network.ends.iter_mut().for_each(|end| end.kick());
        for _ in 0..1_000_000 {
            if let Some(side) = (0..2).find(|&side| network.can_receive(side)) {
                network.receive(side);
                network.ends[side].channel.take_stop();
            } else if let Some(end) = network.ends.iter_mut().find(|it| it.can_complete()) {
                end.complete();
            } else {
                return;
            }
        }
        panic!("the ends never stop sending");
    }

    /// Replaces [`NEAR`], resets [`FAR`], and connects them.
    pub fn reload_near(&mut self) {
        self.network.cut();
        self.network.reload(NEAR);
        self.channel(FAR).reset();
        self.connect();
    }

    pub fn open(&mut self, side: usize, access: Access) -> File {
        File(side, self.channel(side).open(access).unwrap())
    }

    /// Writes a message, for which there must be room.
    pub fn write(&mut self, File(side, id): File, message: &str) -> Result<(), Error> {
        let channel = self.channel(side);
        channel.prepare_write(id)?;
        assert!(channel.has_room(message.len()));
        commit(channel, id, message.as_bytes());
        Ok(())
    }

    /// Opens a file and writes `messages` to it.
    pub fn start(&mut self, side: usize, access: Access, messages: &[&str]) -> File {
        let file = self.open(side, access);
        messages.iter().for_each(|it| self.write(file, it).unwrap());
        file
    }

    /// Sends a whole transfer from [`NEAR`].
    pub fn send(&mut self, messages: &[&str]) {
        let writer = self.start(NEAR, Access::Write, messages);
        assert_eq!(self.close(writer), Ok(true));
    }

    /// One read of up to `len` bytes: the bytes, `<end>`, `<nothing>`, or the error as in `<Reset>`.
    pub fn read_some(&mut self, File(side, id): File, len: usize) -> String {
        self.deliver();
        let channel = self.channel(side);
        let result = channel.prepare_read(id).and_then(|next| match next {
            None => Ok("<nothing>".into()),
            Some(Next::End) => channel.consume_end(id).map(|()| "<end>".into()),
            Some(Next::Bytes(rest)) => {
                let bytes = copy(channel, rest.min(len));
                channel.consume(id, bytes.len());
                Ok(String::from_utf8(bytes).unwrap())
            }
        });
        result.unwrap_or_else(|error| format!("<{error:?}>"))
    }

    /// Checks what one whole read after another gives.
    #[track_caller]
    pub fn expect(&mut self, file: File, expected: &[&str]) {
        let found: Vec<_> = expected
            .iter()
            .map(|_| self.read_some(file, usize::MAX))
            .collect();
        assert_eq!(found, expected);
    }

    /// Whether the peer has acknowledged `mark`, once the connection is idle.
    pub fn wait(&mut self, File(side, id): File, mark: Mark) -> Result<bool, Error> {
        self.deliver();
        self.channel(side).is_delivered(id, mark)
    }

    /// Closes a file in good order. `Ok(false)` means that the close would still be waiting.
    pub fn close(&mut self, file: File) -> Result<bool, Error> {
        let mark = self.channel(file.0).close(file.1, Exit::Clean);
        let result = mark.map_or(Ok(true), |mark| self.wait(file, mark));
        self.leave(file, Exit::Clean);
        result
    }

    /// Closes a file without waiting.
    pub fn leave(&mut self, File(side, id): File, exit: Exit) {
        self.channel(side).release(id, exit);
    }

    /// The transfers and the bytes that `side` has dropped.
    pub fn dropped(&mut self, side: usize) -> (u64, u64) {
        self.deliver();
        let dropped = self.channel(side).dropped();
        (dropped.transfers, dropped.bytes)
    }
}
