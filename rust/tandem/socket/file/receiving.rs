// SPDX-License-Identifier: GPL-2.0

//! `recvmsg`.

use super::{File, SLICE};
use crate::socket::channel::{Guard, Handle, SocketChannel};
use kernel::prelude::*;
use rdma_support::{
    socket::{MessageFlags, Received, Wait},
    usercopy::Destination,
};
use tandem_protocol::socket::Kind;

/// What a call has done so far.
struct Call<'a, D> {
    file: &'a File,
    handle: &'a Handle,
    to: &'a mut D,
    flags: MessageFlags,
    /// The size of the program's buffer, and `SO_RCVBUF`.
    len: usize,
    limit: usize,
    received: Received,
}

#[inline(always)]
pub(super) fn receive(
    file: &File,
    handle: &Handle,
    to: &mut impl Destination,
    flags: MessageFlags,
    mut wait: Wait<'_>,
) -> Result<Received> {
    let (len, buffers) = (to.remaining(), file.sock.buffers());
    let least = match flags.has(MessageFlags::WAITALL) {
        true => len,
        false => len.min(buffers.low_water),
    };
    let mut call = Call {
        file,
        handle,
        to,
        flags,
        len,
        limit: buffers.receive,
        received: Received::default(),
    };
    loop {
        let reader = file.reader.lock();
        let result = call.take_what_is_there(least);
        drop(reader);
        let result = match result {
            Ok(true) => return Ok(call.received),
            Ok(false) => wait.sleep(),
            Err(error) => Err(error),
        };
        if let Err(error) = result {
            return (call.received.len != 0)
                .then_some(call.received)
                .ok_or(error);
        }
    }
}

impl<'a, D: Destination> Call<'a, D> {
    /// Returns whether the call is over: it has a message, `least` bytes, or all that will come.
    #[inline(always)]
    fn take_what_is_there(&mut self, least: usize) -> Result<bool> {
        let (handle, is_peeking) = (self.handle, self.flags.has(MessageFlags::PEEK));
        let mut state = handle.lock();
        while let Some(next) = state.get(handle)?.peek() {
            if self.file.kind == Kind::SeqPacket {
                return self.take_message(state, next).map(|()| true);
            }
            let offset = usize::from(is_peeking) * self.received.len;
            let there = next.saturating_sub(offset);
            let len = there.min(self.len - self.received.len);
            let (mut copied, mut result) = (len, Ok(()));
            // On a stream, this flag drops the bytes.
            if !self.flags.has(MessageFlags::TRUNC) {
                (state, copied, result) = self.copy(state, offset, len);
            }
            self.received.len += copied;
            if !is_peeking {
                state.connections.consume(handle.id, copied, self.limit);
            }
            if result.is_err() || self.received.len >= least {
                SocketChannel::unlock_and_send(state);
                return result.map(|()| true);
            }
            if len == 0 {
                break;
            }
        }
        let connection = state.get(handle)?;
        let (is_shut, is_whole) = (connection.is_read_shut(), connection.is_peer_done());
        // A peek leaves the bytes in the buffer, so all that it waits for must fit there.
        let wanted = if is_peeking { least } else { 0 };
        state.connections.want(handle.id, wanted);
        SocketChannel::unlock_and_send(state);
        if is_shut && !is_whole && self.received.len == 0 {
            self.file.sock.take_error()?;
        }
        Ok(is_shut)
    }

    #[inline(always)]
    fn take_message(&mut self, state: Guard<'a>, len: usize) -> Result {
        let (mut state, copied, result) = self.copy(state, 0, len.min(self.len));
        result?;
        if !self.flags.has(MessageFlags::PEEK) {
            state.connections.consume(self.handle.id, len, self.limit);
        }
        SocketChannel::unlock_and_send(state);
        let tells_length = self.flags.has(MessageFlags::TRUNC);
        self.received = Received {
            len: if tells_length { len } else { copied },
            is_truncated: copied < len,
        };
        Ok(())
    }

    /// Copies `len` bytes from `offset` on, and returns how many it could. It drops the lock between
    /// slices, and for page faults.
    #[inline(always)]
    fn copy(
        &mut self,
        mut state: Guard<'a>,
        offset: usize,
        len: usize,
    ) -> (Guard<'a>, usize, Result) {
        let (mut copied, mut held) = (0, 0);
        while copied < len {
            let connection = state.get(self.handle);
            let piece = connection.map_or(&[][..], |it| it.bytes(offset + copied, len - copied));
            let (size, taken) = (piece.len(), self.to.copy_from(piece));
            (copied, held) = (copied + taken, held + taken);
            if taken == size && size != 0 && (held < SLICE || copied == len) {
                continue;
            }
            drop(state);
            let result = match size {
                0 => Err(EIO),
                _ if taken < size => self.to.fault_in(len - copied),
                _ => Ok(()),
            };
            (state, held) = (self.handle.lock(), 0);
            if result.is_err() {
                return (state, copied, result);
            }
        }
        (state, copied, Ok(()))
    }
}
