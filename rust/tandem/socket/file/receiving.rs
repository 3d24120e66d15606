// SPDX-License-Identifier: GPL-2.0

//! `recvmsg`.

use super::{File, Phase, SLICE};
use crate::socket::channel::{Guard, Handle, SocketChannel};
use kernel::prelude::*;
use rdma_support::{
    compat::errno::ENOTCONN,
    socket::{MessageFlags, Received, Wait},
    usercopy::Destination,
};
use tandem_protocol::socket::{Kind, ShortRead};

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
    /// The bytes that it has copied under this hold of the lock.
    held: usize,
}

/// How many bytes a call on a stream waits for.
#[inline(always)]
fn least(len: usize, flags: MessageFlags, low_water: usize) -> usize {
    match flags.has(MessageFlags::WAITALL) {
        true => len,
        false => len.min(low_water),
    }
}

/// Waits for a message, and if it is short, reads it and returns its length. Otherwise it changes nothing.
#[inline(always)]
pub(super) fn receive_short(
    file: &File,
    to: &mut impl Destination,
    flags: MessageFlags,
    wait: &mut Wait<'_>,
) -> Result<Option<usize>> {
    use MessageFlags as F;
    if [F::PEEK, F::TRUNC, F::OOB, F::ERRQUEUE]
        .into_iter()
        .any(|flag| flags.has(flag))
    {
        return Ok(None);
    }
    let (room, buffers) = (to.remaining(), file.sock.buffers());
    let lengths = (least(room, flags, buffers.low_water), room);
    loop {
        let reader = file.reader.lock();
        let Some(handle) = &*reader else {
            return Ok(None);
        };
        let (mut state, take) = (handle.lock(), |bytes: &[u8]| to.copy_all_from(bytes));
        match (state.connections).read_short(handle.id, lengths, buffers.receive, take) {
            ShortRead::Done { len, may_be_due } => {
                if may_be_due {
                    SocketChannel::unlock_and_send(state);
                }
                return Ok(Some(len));
            }
            ShortRead::Declined => return Ok(None),
            ShortRead::Empty => drop(state),
        }
        drop(reader);
        wait.spin_or_sleep()?;
    }
}

#[inline(never)]
pub(super) fn receive(
    file: &File,
    to: &mut impl Destination,
    flags: MessageFlags,
    wait: Wait<'_>,
) -> Result<Received> {
    match file.phase() {
        _ if flags.has(MessageFlags::ERRQUEUE) => Err(EAGAIN),
        Phase::Listening(_) => Err(ENOTCONN),
        _ if flags.has(MessageFlags::OOB) => Err(EINVAL),
        Phase::Connected(handle) => receive_on(file, &handle, to, flags, wait),
        Phase::Unconnected([is_read_shut, _]) => {
            file.sock.take_error()?;
            is_read_shut.then(Received::default).ok_or(ENOTCONN)
        }
    }
}

#[inline(always)]
fn receive_on(
    file: &File,
    handle: &Handle,
    to: &mut impl Destination,
    flags: MessageFlags,
    mut wait: Wait<'_>,
) -> Result<Received> {
    let (len, buffers) = (to.remaining(), file.sock.buffers());
    let least = least(len, flags, buffers.low_water);
    let mut call = Call {
        file,
        handle,
        to,
        flags,
        len,
        limit: buffers.receive,
        received: Received::default(),
        held: 0,
    };
    loop {
        let reader = file.reader.lock();
        let result = call.take_what_is_there(least);
        drop(reader);
        let result = match result {
            Ok(true) => return Ok(call.received),
            Ok(false) => wait.spin_or_sleep(),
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
        self.held = 0;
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
        let mut copied = 0;
        while copied < len {
            if self.held == SLICE {
                drop(state);
                (state, self.held) = (self.handle.lock(), 0);
            }
            let (connection, most) = (
                state.get(self.handle),
                (len - copied).min(SLICE - self.held),
            );
            let piece = connection.map_or(&[][..], |it| it.bytes(offset + copied, most));
            let (size, taken) = (piece.len(), self.to.copy_from(piece));
            (copied, self.held) = (copied + taken, self.held + taken);
            if taken == size && size != 0 {
                continue;
            }
            drop(state);
            let result = match size {
                0 => Err(EIO),
                _ => self.to.fault_in(len - copied),
            };
            (state, self.held) = (self.handle.lock(), 0);
            if result.is_err() {
                return (state, copied, result);
            }
        }
        (state, copied, Ok(()))
    }
}
