// SPDX-License-Identifier: GPL-2.0

//! Character devices that are streams, with `poll`, `fsync` and data for each device.
//!
//! C header: [`include/linux/fs.h`](srctree/include/linux/fs.h)

use core::marker::PhantomData;
use kernel::{
    error::from_result,
    fs::File,
    iov::{IovIterDest, IovIterSource},
    prelude::*,
    sync::{global_lock, poll::PollTable, Arc},
    types::ForeignOwnable,
    uaccess::UserSlice,
    ModuleMetadata,
};
use rdma_sys as sys;

const MINOR_BITS: u32 = 20;
const FIONREAD: c_uint = 0x541b;

global_lock! {
    // SAFETY: Initialised when this module loads.
    pub(crate) unsafe(uninit) static NODES: Mutex<KVec<(sys::dev_t, Arc<dyn Opener>)>> = KVec::new();
}

/// What stands behind one device node.
pub trait Opener: Send + Sync + 'static {
    /// Makes the state of a new open file.
    fn open(&self) -> Result<KBox<dyn Stream>>;
}

/// What a file could do without waiting.
pub struct Readiness {
    /// `EPOLLIN`.
    pub readable: bool,
    /// `EPOLLOUT`.
    pub writable: bool,
    /// `EPOLLERR` and `EPOLLHUP`.
    pub broken: bool,
}

/// How long the task that closes a file can be kept waiting.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Patience {
    /// Not at all: the file is non-blocking, or the task was killed or is the kernel's.
    None,
    /// For a bounded time: the task is exiting, so no signal can reach it.
    Bounded,
    /// Until a signal comes.
    Interruptible,
}

/// An open file. Every call is in process context, and they can overlap.
pub trait Stream: Send + Sync {
    /// `read` and `readv`.
    fn read(&self, to: &mut IovIterDest<'_>, nonblocking: bool) -> Result<usize>;
    /// `write` and `writev`.
    fn write(&self, from: &mut IovIterSource<'_>, nonblocking: bool) -> Result<usize>;
    /// `poll`.
    fn poll(&self, file: &File, table: &PollTable<'_>) -> Readiness;
    /// `FIONREAD`.
    fn readable_bytes(&self) -> usize;
    /// `fsync`.
    fn fsync(&self) -> Result;
    /// Every `close` of a descriptor; that gets the result.
    fn flush(&self, patience: Patience) -> Result;
    /// The last one, after which the stream is dropped.
    fn release(&self, patience: Patience);
}

/// A major number, whose open files keep one module loaded.
///
/// # Invariants
///
/// `major` is registered with `minors` minors.
pub struct Major {
    major: u32,
    minors: u32,
    name: &'static CStr,
}

impl Major {
    /// Takes a free major number for module `M`.
    pub fn new<M: ModuleMetadata>(name: &'static CStr, minors: u32) -> Result<Arc<Self>> {
        let operations: &'static _ = Operations::<M>::TABLE;
        // SAFETY: The name and the operations are static.
        let major = unsafe { sys::__register_chrdev(0, 0, minors, name.as_char_ptr(), operations) };
        let major = u32::try_from(major).map_err(|_| Error::from_errno(major))?;
        // INVARIANT: Registered above.
        Ok(Arc::new(
            Self {
                major,
                minors,
                name,
            },
            GFP_KERNEL,
        )?)
    }
}

impl Drop for Major {
    fn drop(&mut self) {
        // SAFETY: It is registered, by the type invariant.
        unsafe { sys::__unregister_chrdev(self.major, 0, self.minors, self.name.as_char_ptr()) };
    }
}

/// A device number that can be opened until this is dropped. Files that are open stay so.
pub struct Node {
    number: sys::dev_t,
    _major: Arc<Major>,
}

impl Node {
    /// Takes a free minor, or fails with `ENOSPC`.
    pub fn new(major: &Arc<Major>, opener: Arc<dyn Opener>) -> Result<Self> {
        let mut nodes = NODES.lock();
        let mut numbers = (0..major.minors).map(|minor| (major.major << MINOR_BITS) | minor);
        let number = numbers.find(|&number| nodes.iter().all(|node| node.0 != number));
        let number = number.ok_or(ENOSPC)?;
        nodes.push((number, opener), GFP_KERNEL)?;
        Ok(Self {
            number,
            _major: major.clone(),
        })
    }

    pub(crate) fn number(&self) -> sys::dev_t {
        self.number
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        let mut nodes = NODES.lock();
        let index = nodes.iter().position(|node| node.0 == self.number);
        let removed = index.map(|index| nodes.remove(index));
        if nodes.is_empty() {
            *nodes = KVec::new();
        }
        drop(nodes);
        drop(removed);
    }
}

struct Operations<M>(PhantomData<M>);

impl<M: ModuleMetadata> Operations<M> {
    const TABLE: &'static sys::file_operations = &sys::file_operations {
        owner: M::THIS_MODULE.as_ptr(),
        open: Some(open),
        read_iter: Some(read),
        write_iter: Some(write),
        poll: Some(poll),
        unlocked_ioctl: Some(ioctl),
        compat_ioctl: kernel::bindings::compat_ptr_ioctl,
        fsync: Some(fsync),
        flush: Some(flush),
        release: Some(release),
        ..pin_init::zeroed()
    };
}

/// A `dyn` pointer is too wide for `private_data`.
type Private = KBox<KBox<dyn Stream>>;

/// # Safety
///
/// `file` went through [`open`], and stays open for `'a`.
#[inline]
unsafe fn parts<'a>(file: *mut sys::file) -> (&'a dyn Stream, bool) {
    // SAFETY: `private_data` came from `into_foreign`, and only `release` takes it back. `fcntl` may
    // change the flags at any time.
    unsafe {
        let flags = (&raw const (*file).f_flags).read_volatile();
        (
            &**Private::borrow((*file).private_data),
            flags & sys::O_NONBLOCK != 0,
        )
    }
}

fn patience(nonblocking: bool) -> Patience {
    // SAFETY: The function has no requirements.
    let task = unsafe { sys::task_flags() };
    if nonblocking || task & (sys::PF_SIGNALED | sys::PF_KTHREAD) != 0 {
        Patience::None
    } else if task & sys::PF_EXITING != 0 {
        Patience::Bounded
    } else {
        Patience::Interruptible
    }
}

/// # Safety
///
/// Only the VFS calls this and the functions below, as the operations of a [`Major`].
unsafe extern "C" fn open(inode: *mut sys::inode, file: *mut sys::file) -> c_int {
    // SAFETY: The inode is valid.
    let number = unsafe { (*inode).i_rdev };
    let opener = NODES
        .lock()
        .iter()
        .find(|node| node.0 == number)
        .map(|node| node.1.clone());
    from_result(|| {
        let stream: Private = KBox::new(opener.ok_or(ENODEV)?.open()?, GFP_KERNEL)?;
        // SAFETY: The file is new, so only we use it.
        unsafe {
            (*file).private_data = stream.into_foreign();
            Ok(sys::stream_open(inode, file))
        }
    })
}

/// # Safety
///
/// See [`open`].
unsafe extern "C" fn read(request: *mut sys::kiocb, to: *mut sys::iov_iter) -> isize {
    // SAFETY: The request's file is open, and the iterator is ours for this call.
    let ((stream, nonblocking), to) =
        unsafe { (parts((*request).ki_filp), IovIterDest::from_raw(to)) };
    from_result(|| stream.read(to, nonblocking).map(|len| len as isize))
}

/// # Safety
///
/// See [`open`].
unsafe extern "C" fn write(request: *mut sys::kiocb, from: *mut sys::iov_iter) -> isize {
    // SAFETY: The request's file is open, and the iterator is ours for this call.
    let (file, from) = unsafe { (parts((*request).ki_filp), IovIterSource::from_raw(from)) };
    from_result(|| file.0.write(from, file.1).map(|len| len as isize))
}

/// # Safety
///
/// See [`open`].
unsafe extern "C" fn poll(file: *mut sys::file, table: *mut sys::poll_table) -> sys::__poll_t {
    // SAFETY: The file is open and has no position, and the table is null or valid for this call.
    let ready = unsafe {
        parts(file)
            .0
            .poll(File::from_raw_file(file), &PollTable::from_raw(table))
    };
    let events = |set, events| if set { events } else { 0 };
    events(ready.readable, sys::POLLIN | sys::POLLRDNORM)
        | events(ready.writable, sys::POLLOUT | sys::POLLWRNORM)
        | events(ready.broken, sys::POLLERR | sys::POLLHUP)
}

/// # Safety
///
/// See [`open`].
unsafe extern "C" fn ioctl(file: *mut sys::file, command: c_uint, argument: c_ulong) -> c_long {
    // SAFETY: The file is open.
    let (stream, _) = unsafe { parts(file) };
    from_result(|| {
        if command != FIONREAD {
            return Err(ENOTTY);
        }
        let out = UserSlice::new(UserPtr::from_addr(argument), size_of::<c_int>());
        out.writer()
            .write(&c_int::try_from(stream.readable_bytes())?)
            .map(|()| 0)
    })
}

/// # Safety
///
/// See [`open`].
unsafe extern "C" fn fsync(
    file: *mut sys::file,
    _: sys::loff_t,
    _: sys::loff_t,
    _: c_int,
) -> c_int {
    // SAFETY: The file is open.
    let (stream, _) = unsafe { parts(file) };
    from_result(|| stream.fsync().map(|()| 0))
}

/// # Safety
///
/// See [`open`].
unsafe extern "C" fn flush(file: *mut sys::file, _: sys::fl_owner_t) -> c_int {
    // SAFETY: The file is open.
    let (stream, nonblocking) = unsafe { parts(file) };
    from_result(|| stream.flush(patience(nonblocking)).map(|()| 0))
}

/// # Safety
///
/// See [`open`].
unsafe extern "C" fn release(_: *mut sys::inode, file: *mut sys::file) -> c_int {
    // SAFETY: The file was open, and this is the last call for it.
    let (nonblocking, stream) =
        unsafe { (parts(file).1, Private::from_foreign((*file).private_data)) };
    stream.release(patience(nonblocking));
    0
}
