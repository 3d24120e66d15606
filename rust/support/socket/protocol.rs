// SPDX-License-Identifier: GPL-2.0

//! Registers a protocol, and passes the calls of `sys/socket.c` on to its [`Socket`]s.

use super::{address, MessageFlags, Queue, Sock, Socket, Wait, OPTION_SIZE};
use crate::compat::this_module;
use core::{marker::PhantomData, slice};
use kernel::{
    error::{code::ENOIOCTLCMD, from_result, to_result},
    iov::{IovIterDest, IovIterSource},
    prelude::*,
    seq_file::SeqFile,
    types::ForeignOwnable,
    ModuleMetadata,
};
use rdma_sys as sys;

/// A registered protocol. There can be one at a time.
///
/// Each socket keeps the module loaded. So register last in the module's `init`, which then must not
/// fail, and drop this when the module unloads. Dropped earlier, it only stops new sockets.
///
/// # Invariants
///
/// The shim's protocol is registered.
pub struct Protocol(());

impl Protocol {
    /// Registers `S` of module `M` as the IP protocol `number`, and creates `/proc/net/<name>`.
    pub fn register<S: Socket, M: ModuleMetadata>(name: &CStr, number: u8) -> Result<Self> {
        let (calls, owner): (&'static _, _) = (Calls::<S>::TABLE, this_module::<M>().as_ptr());
        // SAFETY: The table is static, and each socket holds a reference to the module that has it.
        // The shim copies the name.
        to_result(unsafe { sys::protocol_register(calls, owner, name.as_char_ptr(), number) })?;
        // INVARIANT: Registered above.
        Ok(Self(()))
    }
}

impl Drop for Protocol {
    fn drop(&mut self) {
        // SAFETY: It is registered, by the type invariant.
        unsafe { sys::protocol_unregister() };
    }
}

/// The functions that the shim calls.
///
/// They share these requirements, which their comments call *the contract*. `data` came from `create`,
/// and `destroy` does not start before the call is over. `sock` is the sock of `data`, and stays
/// attached to its socket. A pointer with a length has that many initialised bytes, which nothing else
/// changes. Every other pointer is valid, and only this call uses it.
struct Calls<S>(PhantomData<S>);

fn status(result: Result) -> c_int {
    from_result(|| result.map(|()| 0))
}

fn count(result: Result<usize>) -> c_int {
    from_result(|| Ok(result?.try_into().unwrap_or(c_int::MAX)))
}

impl<S: Socket> Calls<S> {
    const TABLE: &'static sys::rust_rdma_socket_ops = &sys::rust_rdma_socket_ops {
        buffer: S::BUFFER as c_int,
        create: Some(Self::create),
        close: Some(Self::close),
        destroy: Some(Self::destroy),
        bind: Some(Self::bind),
        listen: Some(Self::listen),
        accept: Some(Self::accept),
        connect: Some(Self::connect),
        name: Some(Self::name),
        send: Some(Self::send),
        receive: Some(Self::receive),
        poll: Some(Self::poll),
        ioctl: Some(Self::ioctl),
        set_option: Some(Self::set_option),
        option: Some(Self::option),
        shutdown: Some(Self::shutdown),
        list: Some(Self::list),
    };

    /// # Safety
    ///
    /// `data` came from `create`, and is not destroyed during `'a`.
    unsafe fn socket<'a>(data: *mut c_void) -> &'a S {
        // SAFETY: By this function's requirements.
        unsafe { Pin::<KBox<S>>::borrow(data) }.get_ref()
    }

    /// # Safety
    ///
    /// `sock` is a new sock of this protocol, and `data` is writable.
    unsafe extern "C" fn create(sock: *mut c_void, data: *mut *mut c_void) -> c_int {
        // SAFETY: By this function's requirements.
        let socket = S::create(unsafe { Sock::hold(sock) });
        // SAFETY: As above.
        status(socket.map(|socket| unsafe { data.write(socket.into_foreign()) }))
    }

    /// # Safety
    ///
    /// The contract.
    unsafe extern "C" fn close(data: *mut c_void, sock: *mut c_void, linger: c_long) {
        // SAFETY: By the contract.
        let (socket, wait) = unsafe { (Self::socket(data), Wait::new(sock, linger)) };
        socket.close(wait);
    }

    /// # Safety
    ///
    /// `data` came from `create`, and this is its last use.
    unsafe extern "C" fn destroy(data: *mut c_void) {
        // SAFETY: By this function's requirements.
        drop(unsafe { Pin::<KBox<S>>::from_foreign(data) });
    }

    /// # Safety
    ///
    /// The contract.
    unsafe extern "C" fn bind(data: *mut c_void, address: *const u8, len: usize) -> c_int {
        // SAFETY: By the contract.
        let (socket, address) =
            unsafe { (Self::socket(data), slice::from_raw_parts(address, len)) };
        status(socket.bind(address))
    }

    /// # Safety
    ///
    /// The contract.
    unsafe extern "C" fn listen(data: *mut c_void, backlog: c_uint) -> c_int {
        // SAFETY: By the contract.
        status(unsafe { Self::socket(data) }.listen(backlog as usize))
    }

    /// # Safety
    ///
    /// The contract, in which `new` is like `data`.
    unsafe extern "C" fn accept(
        data: *mut c_void,
        new: *mut c_void,
        sock: *mut c_void,
        timeout: c_long,
    ) -> c_int {
        // SAFETY: By the contract.
        let (socket, new, wait) = unsafe {
            (
                Self::socket(data),
                Self::socket(new),
                Wait::new(sock, timeout),
            )
        };
        status(socket.accept(new, wait))
    }

    /// # Safety
    ///
    /// The contract.
    unsafe extern "C" fn connect(
        data: *mut c_void,
        address: *const u8,
        len: usize,
        sock: *mut c_void,
        timeout: c_long,
    ) -> c_int {
        // SAFETY: By the contract.
        let (socket, address, wait) = unsafe {
            let address = slice::from_raw_parts(address, len);
            (Self::socket(data), address, Wait::new(sock, timeout))
        };
        status(socket.connect(address, wait))
    }

    /// # Safety
    ///
    /// The contract. `out` has room for a `struct sockaddr_storage`.
    unsafe extern "C" fn name(data: *mut c_void, peer: c_int, out: *mut u8) -> c_int {
        // SAFETY: By the contract.
        let socket = unsafe { Self::socket(data) };
        let name = match peer {
            0 => Ok(socket.local_name()),
            _ => socket.peer_name(peer == 2),
        };
        count(name.map(address::encode).map(|(bytes, len)| {
            // SAFETY: `out` has room for `len` bytes, by this function's requirements.
            unsafe { out.copy_from_nonoverlapping(bytes.as_ptr(), len) };
            len
        }))
    }

    /// # Safety
    ///
    /// The contract. `from` is a source.
    unsafe extern "C" fn send(
        data: *mut c_void,
        from: *mut sys::iov_iter,
        flags: c_uint,
        sock: *mut c_void,
        timeout: c_long,
    ) -> c_int {
        // SAFETY: By the contract.
        let (socket, from, wait) = unsafe {
            let from = IovIterSource::from_raw(from);
            (Self::socket(data), from, Wait::new(sock, timeout))
        };
        count(socket.send(from, MessageFlags(flags), wait))
    }

    /// # Safety
    ///
    /// The contract. `to` is a destination.
    unsafe extern "C" fn receive(
        data: *mut c_void,
        to: *mut sys::iov_iter,
        flags: c_uint,
        result_flags: *mut c_uint,
        sock: *mut c_void,
        timeout: c_long,
    ) -> c_int {
        // SAFETY: By the contract.
        let (socket, to, result_flags, wait) = unsafe {
            let (to, wait) = (IovIterDest::from_raw(to), Wait::new(sock, timeout));
            (Self::socket(data), to, &mut *result_flags, wait)
        };
        count(socket.receive(to, MessageFlags(flags), wait).map(|it| {
            *result_flags |= u32::from(it.is_truncated) * sys::MSG_TRUNC;
            it.len
        }))
    }

    /// # Safety
    ///
    /// The contract.
    unsafe extern "C" fn poll(data: *mut c_void) -> u32 {
        // SAFETY: By the contract.
        unsafe { Self::socket(data) }.poll().0
    }

    /// # Safety
    ///
    /// The contract.
    unsafe extern "C" fn ioctl(data: *mut c_void, command: c_uint, result: *mut c_int) -> c_int {
        let queue = match command {
            sys::FIONREAD => Queue::Receive,
            sys::TIOCOUTQ => Queue::Send,
            _ => return ENOIOCTLCMD.to_errno(),
        };
        // SAFETY: By the contract.
        let len = unsafe { Self::socket(data) }.queued(queue);
        // SAFETY: By the contract.
        status(len.map(|len| unsafe { result.write(count(Ok(len))) }))
    }

    /// # Safety
    ///
    /// The contract.
    unsafe extern "C" fn set_option(
        data: *mut c_void,
        level: c_int,
        name: c_int,
        value: *const u8,
        len: usize,
    ) -> c_int {
        // SAFETY: By the contract.
        let (socket, value) = unsafe { (Self::socket(data), slice::from_raw_parts(value, len)) };
        status(socket.set_option(level, name, value))
    }

    /// # Safety
    ///
    /// The contract. `value` has [`OPTION_SIZE`] initialised bytes.
    unsafe extern "C" fn option(
        data: *mut c_void,
        level: c_int,
        name: c_int,
        value: *mut u8,
    ) -> c_int {
        // SAFETY: By the contract.
        let (socket, value) =
            unsafe { (Self::socket(data), &mut *value.cast::<[u8; OPTION_SIZE]>()) };
        count(socket.option(level, name, value))
    }

    /// # Safety
    ///
    /// The contract.
    unsafe extern "C" fn shutdown(data: *mut c_void, how: c_int) -> c_int {
        let (read, write) = match how as sys::sock_shutdown_cmd {
            sys::SHUT_RD => (true, false),
            sys::SHUT_WR => (false, true),
            sys::SHUT_RDWR => (true, true),
            _ => return EINVAL.to_errno(),
        };
        // SAFETY: By the contract.
        status(unsafe { Self::socket(data) }.shutdown(read, write))
    }

    /// # Safety
    ///
    /// `file` is being shown, and only this call uses it.
    unsafe extern "C" fn list(file: *mut sys::seq_file) {
        // SAFETY: By this function's requirements.
        S::list(unsafe { SeqFile::from_raw(file) });
    }
}
