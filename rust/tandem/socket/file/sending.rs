// SPDX-License-Identifier: GPL-2.0

//! `sendmsg`.

use super::{File, Phase, SLICE};
use crate::socket::{
    channel::{Guard, Handle, SocketChannel},
    owner::{errno, wait_for_page},
};
use kernel::prelude::*;
use rdma_support::{socket::Wait, usercopy::Source};
use tandem_protocol::{
    socket::{Kind, PAGE},
    wire::MAX_MESSAGE,
};

/// The most bytes of a stream that are copied before the first of them is sent.
const RECORD: usize = 256 << 10;

/// Sends a short message for which there is room, and returns its length. Otherwise it changes nothing.
#[inline(always)]
pub(super) fn send_short(file: &File, from: &mut impl Source) -> Option<usize> {
    let len = Some(from.remaining()).filter(|&len| len < PAGE)?;
    let (limit, writer) = (file.sock.buffers().send, file.writer.lock());
    let handle = writer.as_ref()?;
    let mut state = handle.lock();
    if (state.connections).write_short(handle.id, len, limit, |record| from.copy_all_to(record))? {
        SocketChannel::unlock_and_send(state);
    }
    Some(len)
}

#[inline(never)]
pub(super) fn send(file: &File, from: &mut impl Source, mut wait: Wait<'_>) -> Result<usize> {
    let Phase::Connected(handle) = &file.phase() else {
        return Err(EPIPE);
    };
    let (len, mut sent) = (from.remaining(), 0);
    if file.kind == Kind::SeqPacket && len > MAX_MESSAGE {
        return Err(EMSGSIZE);
    }
    loop {
        let writer = file.writer.lock();
        let result = send_what_fits(file, handle, from, &mut sent);
        drop(writer);
        let result = match result {
            Ok(true) => return Ok(sent),
            Ok(false) => wait.sleep(),
            Err(error) => Err(error),
        };
        if let Err(error) = result {
            return (sent != 0).then_some(sent).ok_or(error);
        }
    }
}

/// Adds to `sent` without waiting for the peer. Returns whether all is sent.
#[inline(always)]
fn send_what_fits(
    file: &File,
    handle: &Handle,
    from: &mut impl Source,
    sent: &mut usize,
) -> Result<bool> {
    let (has_messages, limit) = (file.kind == Kind::SeqPacket, file.sock.buffers().send);
    loop {
        let (mut state, len) = (handle.lock(), from.remaining());
        match state.get(handle)? {
            it if it.is_write_shut() => return Err(EPIPE),
            it if it.is_asking() => return Ok(false),
            _ if len == 0 && !has_messages => return Ok(true),
            _ => {}
        }
        let len = match state.connections.room(handle.id, len, limit) {
            0 => {
                SocketChannel::unlock_and_send(state);
                return Ok(false);
            }
            room if has_messages && len > room => {
                state.connections.stretch(handle.id, len).map_err(errno)?;
                len
            }
            _ if has_messages => len,
            room => len.min(room).min(RECORD),
        };
        let mut copied = 0;
        let (mut state, result) = draft(file, handle, state, from, len, &mut copied);
        // Part of a stream's bytes is better than none, but part of a message is not.
        let is_kept = result.is_ok() || (copied != 0 && !has_messages && result != Err(EPIPE));
        if is_kept {
            state.connections.commit(handle.id);
            *sent += copied;
        } else {
            state.connections.discard_draft(handle.id);
        }
        SocketChannel::unlock_and_send(state);
        result?;
        if from.remaining() == 0 {
            return Ok(true);
        }
    }
}

/// Copies `len` bytes into the draft of a record, and counts them in `copied`. It drops the lock
/// between slices, and to wait for memory.
#[inline(always)]
fn draft<'a>(
    file: &File,
    handle: &'a Handle,
    mut state: Guard<'a>,
    from: &mut impl Source,
    len: usize,
    copied: &mut usize,
) -> (Guard<'a>, Result) {
    loop {
        let (slice, mut has_faulted) = ((len - *copied).min(SLICE), false);
        let added = state.connections.draft(handle.id, slice, |piece| {
            let filled = from.copy_to(piece);
            has_faulted = filled < piece.len();
            filled
        });
        *copied += added.unwrap_or(0);
        if added.is_some() && *copied == len {
            return (state, Ok(()));
        }
        drop(state);
        let page = match (added, has_faulted) {
            (None, _) => wait_for_page(&file.cgroup).map(Some),
            (_, true) => from.fault_in(len - *copied).map(|()| None),
            (_, false) => Ok(None),
        };
        state = handle.lock();
        let result = match (state.get(handle).map(|it| it.is_write_shut()), page) {
            (Ok(false), Ok(Some(page))) => state.connections.supply(handle.id, page).map_err(errno),
            (Ok(false), page) => page.map(drop),
            _ => Err(EPIPE),
        };
        if result.is_err() {
            return (state, result);
        }
    }
}
