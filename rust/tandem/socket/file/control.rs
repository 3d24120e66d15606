// SPDX-License-Identifier: GPL-2.0

//! The calls that give a socket its names and its peer, and take them away.

use super::{options::Options, wildcard, File, Phase};
use crate::socket::{
    channel::{is_loopback, is_unicast, Destination, Handle},
    listener::Listener,
    owner::Owner,
    ports::Binding,
};
use core::net::{Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};
use kernel::{
    alloc::flags::GFP_KERNEL_ACCOUNT,
    prelude::*,
    sync::{Arc, UniqueArc},
};
use rdma_support::{
    compat::errno::{
        EADDRINUSE, EADDRNOTAVAIL, EAFNOSUPPORT, EALREADY, ECONNABORTED, ECONNREFUSED, ECONNRESET,
        EINPROGRESS, EISCONN, ENETUNREACH, ENOBUFS, ENOTCONN,
    },
    socket::{address, ip, Readiness, Wait},
};
use tandem_protocol::socket::{Claim, Request, State};

pub(super) struct Control {
    /// What `getsockname` gives. An IPv4 address is mapped.
    pub(super) name: SocketAddrV6,
    /// What was given to `bind`. Parts that are 0 were left to the kernel.
    bound: SocketAddrV6,
    binding: Option<Arc<Binding>>,
    /// No `connect` has reported the outcome of the connection's request yet.
    is_connecting: bool,
    /// Its connection has not been seen to end, and has `binding` until then.
    has_peer: bool,
    pub(super) options: Options,
}

impl Control {
    pub(super) fn new(wildcard: Ipv6Addr, is_ipv6_only: bool) -> Self {
        let name = SocketAddrV6::new(wildcard, 0, 0, 0);
        Self {
            name,
            bound: name,
            binding: None,
            is_connecting: false,
            has_peer: false,
            options: Options::new(is_ipv6_only),
        }
    }

    /// As in TCP, a port that `bind` has not named is given up when the connection is over.
    pub(super) fn is_bound(&mut self, file: &File) -> bool {
        if self.has_peer && file.state() == Some(State::Closed) {
            self.release_port();
        }
        self.binding.is_some()
    }

    fn release_port(&mut self) {
        self.has_peer = false;
        self.binding.take_if(|_| self.bound.port() == 0);
    }

    fn claim(&self, file: &File, name: SocketAddrV6) -> Claim {
        let it = file.sock.describe();
        Claim {
            address: *name.ip(),
            is_ipv6_only: self.options.is_ipv6_only(),
            interface: first_set([name.scope_id(), it.interface]),
            reuses_address: it.reuses_address,
            shares_with: it.reuses_port.then_some(it.uid),
            is_listening: false,
        }
    }

    fn bind(&mut self, file: &File, name: SocketAddrV6) -> Result<Arc<Binding>> {
        let claim = self.claim(file, name);
        let binding = Binding::new(&file.node.ports, file.kind, name.port(), claim)?;
        (self.name, self.bound, self.binding) = (name, name, Some(binding.clone()));
        self.name.set_port(binding.port());
        Ok(binding)
    }

    /// Its binding, to an unused port if it had none.
    fn binding(&mut self, file: &File) -> Result<Arc<Binding>> {
        let binding = self.binding.clone();
        binding.map_or_else(|| self.bind(file, self.bound), Ok)
    }

    /// Resets its connection, or stops listening. It keeps only the names that were given to `bind`.
    fn disconnect(&mut self, file: &File) {
        match file.phase() {
            Phase::Unconnected(_) => {}
            Phase::Connected(handle) => handle.call(|connections, id| connections.abort(id, None)),
            Phase::Listening(listener) => {
                self.binding.iter().for_each(|it| it.stop_listening());
                listener.close();
                let mut listeners = file.node.listeners.lock();
                listeners.retain(|other| !Arc::ptr_eq(other, &listener));
                file.sock.set_listening(false);
            }
        }
        file.set_phase(Phase::Unconnected([false; 2]));
        self.is_connecting = false;
        self.name.set_ip(*self.bound.ip());
        self.release_port();
        self.binding
            .iter()
            .for_each(|it| it.move_to(*self.bound.ip()));
        file.sock.wake(Readiness::default());
    }
}

fn first_set(scopes: [u32; 2]) -> u32 {
    scopes.into_iter().find(|&it| it != 0).unwrap_or(0)
}

/// Parses an address. Only a link-local one keeps a scope, which it must have.
fn parse(file: &File, bytes: &[u8]) -> Result<SocketAddrV6> {
    let (address, port, scope) = match address::parse(bytes, file.is_ipv6)? {
        SocketAddr::V4(name) => (name.ip().to_ipv6_mapped(), name.port(), 0),
        SocketAddr::V6(name) => (*name.ip(), name.port(), name.scope_id()),
    };
    let scope = match address.is_unicast_link_local() {
        true => Some(first_set([scope, file.sock.describe().interface])).filter(|&it| it != 0),
        false => Some(0),
    };
    Ok(SocketAddrV6::new(address, port, 0, scope.ok_or(EINVAL)?))
}

fn is_ipv4(name: SocketAddrV6) -> bool {
    name.ip().to_ipv4_mapped().is_some()
}

fn is_wildcard(name: SocketAddrV6) -> bool {
    name.ip().to_canonical().is_unspecified()
}

pub(super) fn bind(file: &File, address: &[u8]) -> Result {
    let name = parse(file, address)?;
    let is_foreign = !is_wildcard(name) && ip::interface_of(*name.ip(), name.scope_id()).is_none();
    // IPv4 makes this check first, and IPv6 last.
    if is_foreign && !file.is_ipv6 {
        return Err(EADDRNOTAVAIL);
    }
    if name.port() != 0 && !ip::may_bind(name.port()) {
        return Err(EACCES);
    }
    let mut control = file.control.lock();
    let is_excluded = file.is_ipv6 && is_ipv4(name) && control.options.is_ipv6_only();
    if control.is_bound(file) || is_excluded || control.has_peer {
        return Err(EINVAL);
    }
    if is_foreign {
        return Err(EADDRNOTAVAIL);
    }
    control.bind(file, name).map(drop)
}

pub(super) fn listen(file: &File, backlog: usize) -> Result {
    let mut control = file.control.lock();
    let listener = match file.phase() {
        Phase::Connected(_) => return Err(EINVAL),
        Phase::Listening(listener) => {
            listener.set_backlog(backlog);
            return Ok(());
        }
        Phase::Unconnected(_) => {
            control.binding(file)?;
            let name = file.in_family(control.name);
            Listener::new(file.sock.clone(), name, file.cgroup.clone())?
        }
    };
    listener.set_backlog(backlog);
    let mut listeners = file.node.listeners.lock();
    listeners.reserve(1, GFP_KERNEL)?;
    let claim = control.claim(file, control.bound);
    control.binding(file)?.listen(claim, listener.clone())?;
    listeners.push_within_capacity(listener.clone())?;
    file.set_phase(Phase::Listening(listener));
    file.sock.set_listening(true);
    Ok(())
}

pub(super) fn accept(file: &File, new: &File, mut wait: Wait<'_>) -> Result {
    let Phase::Listening(listener) = file.phase() else {
        return Err(EINVAL);
    };
    // Allocated first, so that a lack of memory loses no connection.
    let place = UniqueArc::<Handle>::new_uninit(GFP_KERNEL_ACCOUNT)?;
    let handle: Arc<Handle> = loop {
        match listener.pop()? {
            Some(handle) => break place.write(handle).into(),
            None => wait.sleep()?,
        }
    };
    let (binding, options) = {
        let control = file.control.lock();
        (control.binding.clone(), control.options)
    };
    let (cgroup, sock, uid) = (
        new.cgroup.clone(),
        new.sock.clone(),
        new.sock.describe().uid,
    );
    let request = handle.call(|connections, id| {
        connections.edit_owner(id, |owner| owner.attach(cgroup, sock, uid));
        connections.set_timeout(id, options.user_timeout());
        connections.get(id).map(|it| it.request)
    });
    let mut control = new.control.lock();
    (control.binding, control.options, control.has_peer) = (binding, options, true);
    control.name = handle.channel.server(&request.ok_or(ECONNABORTED)?);
    new.set_phase(Phase::Connected(handle));
    Ok(())
}

/// Sends the request.
fn start(file: &File, control: &mut Control, address: &[u8]) -> Result<Arc<Handle>> {
    let (mut server, it) = (parse(file, address)?, file.sock.describe());
    if is_wildcard(server) {
        server.set_ip(match is_ipv4(server) {
            true => Ipv4Addr::LOCALHOST.to_ipv6_mapped(),
            false => Ipv6Addr::LOCALHOST,
        });
    }
    let own = control.bound;
    let is_excluded = file.is_ipv6 && is_ipv4(server) && control.options.is_ipv6_only();
    let is_mixed = is_ipv4(own) != is_ipv4(server) && *own.ip() != wildcard(true);
    if is_mixed && is_ipv4(own) {
        return Err(EAFNOSUPPORT);
    }
    if !is_unicast(*server.ip()) || is_excluded || is_mixed {
        return Err(ENETUNREACH);
    }
    if is_loopback(*own.ip()) && ip::interface_of(*server.ip(), 0).is_none() {
        return Err(EINVAL);
    }
    let place = UniqueArc::<Handle>::new_uninit(GFP_KERNEL_ACCOUNT)?;
    let binding = control.binding(file);
    let port = binding
        .map_err(|it| if it == EADDRINUSE { EADDRNOTAVAIL } else { it })?
        .port();
    let request = Request {
        kind: file.kind,
        client: SocketAddrV6::new(*own.ip(), port, 0, own.scope_id()),
        port: server.port(),
    };
    let destination = Destination {
        address: *server.ip(),
        scope: first_set([server.scope_id(), it.interface]),
    };
    // The error of an earlier connection must not be taken for this one's.
    let _ = file.sock.take_error();
    let owner = Owner::new(file.cgroup.clone(), Some(file.sock.clone()), it.uid).ok_or(ENOBUFS)?;
    let timeout = control.options.user_timeout();
    let (handle, name) = file.node.connect(destination, request, owner, timeout)?;
    let handle: Arc<Handle> = place.write(handle).into();
    (control.name, control.is_connecting, control.has_peer) = (name, true, true);
    control.binding.iter().for_each(|it| it.move_to(*name.ip()));
    file.set_phase(Phase::Connected(handle.clone()));
    // A poller may have seen the unconnected socket since the answer came.
    file.sock.wake(Readiness::default());
    Ok(handle)
}

pub(super) fn connect(file: &File, address: &[u8], mut wait: Wait<'_>) -> Result {
    while !try_to_connect(file, address, &mut wait)? {}
    Ok(())
}

/// Returns false if the request should be made again, on one of the peer's other channels.
fn try_to_connect(file: &File, address: &[u8], wait: &mut Wait<'_>) -> Result<bool> {
    let mut control = file.control.lock();
    if address::is_unspecified(address)? {
        let had_peer = file.state().is_some_and(|it| it != State::Closed);
        control.disconnect(file);
        if had_peer {
            file.sock.set_error(ECONNRESET);
        }
        return Ok(true);
    }
    let (handle, pending) = match file.phase() {
        Phase::Connected(handle) if control.is_connecting => (handle, EALREADY),
        Phase::Connected(_) | Phase::Listening(_) => return Err(EISCONN),
        Phase::Unconnected(_) => {
            let was_bound = control.binding.is_some();
            let handle = start(file, &mut control, address).inspect_err(|_| {
                control.binding.take_if(|_| !was_bound);
            })?;
            if !wait.may_sleep() {
                return Err(EINPROGRESS);
            }
            (handle, EINPROGRESS)
        }
    };
    drop(control);
    while handle.lock().get(&handle)?.is_asking() {
        wait.sleep()
            .map_err(|it| if it == EAGAIN { pending } else { it })?;
    }
    let mut control = file.control.lock();
    if !matches!(file.phase(), Phase::Connected(it) if Arc::ptr_eq(&it, &handle)) {
        return Err(EPIPE);
    }
    control.is_connecting = false;
    // If a reset has followed the answer before this call woke up, the data before it stays readable.
    let has_waited = pending == EINPROGRESS && handle.lock().get(&handle)?.was_answered();
    if has_waited || file.state() != Some(State::Closed) {
        return Ok(true);
    }
    let error = file.sock.take_error().err().unwrap_or(ECONNABORTED);
    control.disconnect(file);
    let is_turned_away = matches!(error, ECONNREFUSED | ENOBUFS) && handle.channel.is_turned_away();
    (pending == EINPROGRESS && is_turned_away)
        .then_some(false)
        .ok_or(error)
}

pub(super) fn shutdown(file: &File, read: bool, write: bool) -> Result {
    let mut control = file.control.lock();
    match (file.phase(), file.state()) {
        (Phase::Unconnected([was_read, was_write]), _) => {
            file.set_phase(Phase::Unconnected([was_read || read, was_write || write]));
            file.sock.wake(Readiness::default());
            return Err(ENOTCONN);
        }
        (Phase::Listening(_), _) if read => control.disconnect(file),
        (Phase::Listening(_), _) => {}
        (Phase::Connected(_), Some(State::Closed)) => return Err(ENOTCONN),
        (Phase::Connected(_), Some(State::SynSent)) => {
            control.disconnect(file);
            file.sock.set_error(ECONNRESET);
        }
        (Phase::Connected(handle), _) => {
            control.is_connecting = false;
            handle.call(|connections, id| connections.shut_down(id, read, write));
        }
    }
    Ok(())
}

/// Dropping the socket ends its connection. This does what may come before.
pub(super) fn close(file: &File, mut linger: Wait<'_>) {
    match file.phase() {
        Phase::Unconnected(_) => {}
        Phase::Connected(handle) if linger.may_sleep() => {
            handle.call(|connections, id| connections.end(id, true));
            let is_delivered = || {
                handle
                    .lock()
                    .get(&handle)
                    .map_or(true, |it| it.is_delivered())
            };
            while !is_delivered() && linger.sleep().is_ok() {}
        }
        Phase::Connected(_) if !file.sock.describe().aborts_on_close => {}
        Phase::Connected(_) | Phase::Listening(_) => file.control.lock().disconnect(file),
    }
}
