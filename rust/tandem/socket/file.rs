// SPDX-License-Identifier: GPL-2.0

//! One socket, and its system calls. Each gives the result and the error that TCP would.
//!
//! [`control`] has the calls that change what the socket is, [`sending`] and [`receiving`] move data,
//! and [`options`] stores the options.

mod control;
mod options;
mod receiving;
mod sending;

use super::{
    channel::{Handle, SocketChannel},
    listener::Listener,
    listing,
    node::{Node, NODE},
};
use crate::fabric::fault::Code;
use control::Control;
use core::net::{Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};
use kernel::{
    alloc::flags::GFP_KERNEL_ACCOUNT,
    iov::{IovIterDest, IovIterSource},
    new_mutex,
    prelude::*,
    seq_file::SeqFile,
    sync::{Arc, Mutex},
};
use rdma_support::{
    compat::errno::{ENOTCONN, EOPNOTSUPP},
    lock::SpinLockBh,
    memcg::MemoryCgroup,
    new_spinlock_bh,
    socket::{MessageFlags, Queue, Readiness, Received, Sock, Socket, Wait, OPTION_SIZE},
};
use tandem_protocol::socket::{Kind, State};

/// The most bytes that are copied under one hold of a channel's lock.
const SLICE: usize = 32 << 10;

/// What a socket is at the moment.
#[derive(Clone)]
enum Phase {
    /// With the directions that `shutdown` has shut all the same: reading, and writing.
    Unconnected([bool; 2]),
    Listening(Arc<Listener>),
    /// From the start of `connect`.
    Connected(Arc<Handle>),
}

/// Its locks nest in the order of their fields, and before those of the node and the channels.
#[pin_data]
pub(super) struct File {
    /// Not held while a call waits.
    #[pin]
    control: Mutex<Control>,
    /// They keep what one call copies together. Neither is held while it waits for the peer. Each has the
    /// handle of `phase`, which saves a short message a lock and a reference.
    #[pin]
    writer: Mutex<Option<Arc<Handle>>>,
    #[pin]
    reader: Mutex<Option<Arc<Handle>>>,
    /// It changes only under `control`.
    #[pin]
    phase: SpinLockBh<Phase>,
    sock: Sock,
    node: Arc<Node>,
    cgroup: MemoryCgroup,
    kind: Kind,
    is_ipv6: bool,
}

impl File {
    #[inline(always)]
    fn phase(&self) -> Phase {
        self.phase.lock().clone()
    }

    fn set_phase(&self, phase: Phase) {
        let handle = match &phase {
            Phase::Connected(handle) => Some(handle.clone()),
            _ => None,
        };
        self.writer.lock().clone_from(&handle);
        *self.reader.lock() = handle;
        let old = core::mem::replace(&mut *self.phase.lock(), phase);
        // Dropping a handle takes its channel's lock.
        drop(old);
    }

    /// The state of its connection, if it has one.
    fn state(&self) -> Option<State> {
        match self.phase() {
            Phase::Connected(handle) => Some(handle.lock().get(&handle).ok()?.state()),
            _ => None,
        }
    }

    /// `name` in the socket's own family.
    fn in_family(&self, name: SocketAddrV6) -> SocketAddr {
        match name.ip().to_ipv4_mapped().filter(|_| !self.is_ipv6) {
            Some(address) => (address, name.port()).into(),
            None => name.into(),
        }
    }
}

fn wildcard(is_ipv6: bool) -> Ipv6Addr {
    match is_ipv6 {
        true => Ipv6Addr::UNSPECIFIED,
        false => Ipv4Addr::UNSPECIFIED.to_ipv6_mapped(),
    }
}

impl Socket for File {
    const BUFFER: usize = 1 << 20;

    fn create(sock: Sock) -> Result<Pin<KBox<Self>>> {
        let (node, it) = (NODE.get().ok_or(ENODEV)?, sock.describe());
        if !it.is_in_initial_netns {
            let why = "network namespaces are not supported; open the socket in the initial one";
            node.warn(Code::NoDevice, why);
            return Err(EOPNOTSUPP);
        }
        let file = pin_init!(Self {
            control <- new_mutex!(Control::new(wildcard(it.is_ipv6), it.is_ipv6_only)),
            writer <- new_mutex!(None),
            reader <- new_mutex!(None),
            phase <- new_spinlock_bh!(Phase::Unconnected([false; 2])),
            sock,
            node,
            cgroup: MemoryCgroup::current(),
            kind: if it.has_messages { Kind::SeqPacket } else { Kind::Stream },
            is_ipv6: it.is_ipv6,
        });
        KBox::pin_init(file, GFP_KERNEL_ACCOUNT)
    }

    fn bind(&self, address: &[u8]) -> Result {
        control::bind(self, address)
    }

    fn listen(&self, backlog: usize) -> Result {
        control::listen(self, backlog)
    }

    fn accept(&self, new: &Self, wait: Wait<'_>) -> Result {
        control::accept(self, new, wait)
    }

    fn connect(&self, address: &[u8], wait: Wait<'_>) -> Result {
        control::connect(self, address, wait)
    }

    fn local_name(&self) -> SocketAddr {
        self.in_family(self.control.lock().name)
    }

    fn peer_name(&self, even_if_gone: bool) -> Result<SocketAddr> {
        let Phase::Connected(handle) = self.phase() else {
            return Err(ENOTCONN);
        };
        let state = handle.lock();
        let connection = state.get(&handle)?;
        if matches!(connection.state(), State::SynSent | State::Closed) && !even_if_gone {
            return Err(ENOTCONN);
        }
        Ok(self.in_family(handle.channel.names(&connection.request)[1]))
    }

    #[inline]
    fn send(
        &self,
        from: &mut IovIterSource<'_>,
        flags: MessageFlags,
        wait: Wait<'_>,
    ) -> Result<usize> {
        if flags.has(MessageFlags::OOB) || flags.has(MessageFlags::FASTOPEN) {
            return Err(EOPNOTSUPP);
        }
        match sending::send_short(self, from) {
            Some(len) => Ok(len),
            None => sending::send(self, from, wait),
        }
    }

    #[inline]
    fn receive(
        &self,
        to: &mut IovIterDest<'_>,
        flags: MessageFlags,
        mut wait: Wait<'_>,
    ) -> Result<Received> {
        match receiving::receive_short(self, to, flags, &mut wait)? {
            Some(len) => Ok(Received {
                len,
                is_truncated: false,
            }),
            None => receiving::receive(self, to, flags, wait),
        }
    }

    fn poll(&self) -> Readiness {
        let handle = match self.phase() {
            Phase::Connected(handle) => handle,
            Phase::Listening(listener) => return Readiness::READABLE.when(listener.load().0 != 0),
            Phase::Unconnected([is_read_shut, _]) => {
                let always = Readiness::WRITABLE | Readiness::HANGUP;
                return always | Readiness::READ_SHUT.when(is_read_shut);
            }
        };
        let (buffers, mut state) = (self.sock.buffers(), handle.lock());
        let Some(it) = state.get(&handle).ok().filter(|it| !it.is_asking()) else {
            return Readiness::default();
        };
        let (is_read_shut, is_write_shut) = (it.is_read_shut(), it.is_write_shut());
        let is_readable = it.is_readable(buffers.low_water);
        let is_writable = is_write_shut || state.connections.poll_room(handle.id, buffers.send);
        if !is_readable {
            state.connections.want(handle.id, buffers.low_water);
        }
        SocketChannel::unlock_and_send(state);
        Readiness::READABLE.when(is_readable)
            | Readiness::WRITABLE.when(is_writable)
            | Readiness::READ_SHUT.when(is_read_shut)
            | Readiness::HANGUP.when(is_read_shut && is_write_shut)
    }

    fn queued(&self, queue: Queue) -> Result<usize> {
        match (self.phase(), queue) {
            (Phase::Listening(_), _) => Err(EINVAL),
            (Phase::Unconnected(_), _) => Ok(0),
            (Phase::Connected(it), Queue::Receive) => Ok(it.lock().get(&it)?.unread()),
            (Phase::Connected(it), Queue::Send) => Ok(it.lock().get(&it)?.unacknowledged()),
        }
    }

    fn set_option(&self, level: i32, name: i32, value: &[u8]) -> Result {
        options::set(self, level, name, value)
    }

    fn option(&self, level: i32, name: i32, value: &mut [u8; OPTION_SIZE]) -> Result<usize> {
        options::get(self, level, name, value)
    }

    fn shutdown(&self, read: bool, write: bool) -> Result {
        control::shutdown(self, read, write)
    }

    fn close(&self, linger: Wait<'_>) {
        control::close(self, linger);
    }

    fn list(file: &SeqFile) {
        NODE.get().inspect(|node| listing::list(file, node));
    }
}
