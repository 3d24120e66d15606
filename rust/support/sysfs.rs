// SPDX-License-Identifier: GPL-2.0

//! A sysfs device class, its devices, and their files and subdirectories.
//!
//! Dropping a [`Device`] or [`Directory`] sleeps until all reads and writes of its files have
//! returned.
//!
//! C header: [`include/linux/sysfs.h`](srctree/include/linux/sysfs.h)

use core::{fmt::Write, ptr};
use kernel::{
    error::{from_err_ptr, to_result},
    page::PAGE_SIZE,
    prelude::*,
    str::Formatter,
    sync::Arc,
    types::Opaque,
};
use rdma_sys as sys;

/// Implements the files of one directory. Both methods run in process context and may sleep.
pub trait Files: Send + Sync + 'static {
    /// Writes the value of `file`, without a newline.
    fn show(&self, file: &str, out: &mut dyn Write) -> Result;

    /// Handles a write to `file`.
    fn store(&self, _file: &str, _value: &[u8]) -> Result {
        Err(EACCES)
    }
}

/// A set of files and their implementation, like `struct attribute_group`.
pub struct Group {
    /// The subdirectory to create for the files, if any.
    pub directory: Option<&'static CStr>,
    /// Files that everyone may read.
    pub read_only: &'static [&'static CStr],
    /// Files that root may also write.
    pub writable: &'static [&'static CStr],
    /// Handles reads and writes of the files.
    pub files: Arc<dyn Files>,
}

/// One sysfs file. `A` is `device_attribute` or `kobj_attribute`, whichever its kobject expects.
#[repr(C)]
struct File<A> {
    attribute: Opaque<A>,
    name: &'static str,
    files: Arc<dyn Files>,
}

impl<A> File<A> {
    /// # Safety
    ///
    /// `attribute` belongs to a live `File<A>`, and `page` is a writable page.
    unsafe extern "C" fn show<P>(_: *mut P, attribute: *mut A, page: *mut c_char) -> isize {
        // SAFETY: Both pointers are valid by this function's requirements, and the attribute is the
        // first field of `File`. The page's last byte is left out, so that it stays NUL.
        let (file, page) = unsafe {
            let page = core::slice::from_raw_parts_mut(page, PAGE_SIZE - 1);
            (&*attribute.cast::<Self>(), page)
        };
        let mut out = Formatter::new(page);
        kernel::error::from_result(|| {
            file.files.show(file.name, &mut out)?;
            out.write_char('\n')?;
            Ok(out.bytes_written() as isize)
        })
    }

    /// # Safety
    ///
    /// `attribute` belongs to a live `File<A>`, and `value` has `len` readable bytes.
    unsafe extern "C" fn store<P>(
        _: *mut P,
        attribute: *mut A,
        value: *const c_char,
        len: usize,
    ) -> isize {
        // SAFETY: By this function's requirements; the attribute is the first field.
        let (file, value) = unsafe {
            let value = core::slice::from_raw_parts(value, len);
            (&*attribute.cast::<Self>(), value)
        };
        kernel::error::from_result(|| file.files.store(file.name, value).map(|()| len as isize))
    }
}

/// [`Group`]s as the NULL-terminated arrays that sysfs takes.
///
/// # Invariants
///
/// The vectors point into each other, so they never reallocate.
struct Table<A> {
    _files: KVec<File<A>>,
    _attributes: KVec<*mut sys::attribute>,
    _groups: KVec<sys::attribute_group>,
    list: KVec<*const sys::attribute_group>,
}

// SAFETY: All pointers point into the table or to static names, and `Files` is `Send` and `Sync`.
unsafe impl<A> Send for Table<A> {}
// SAFETY: As above; nothing changes after construction.
unsafe impl<A> Sync for Table<A> {}

impl<A> Table<A> {
    /// # Safety
    ///
    /// `A` is a C structure that starts with a `struct attribute`.
    unsafe fn new(groups: &[Group], set_callbacks: impl Fn(*mut A)) -> Result<Self> {
        let count = groups.iter().map(|g| g.read_only.len() + g.writable.len());
        let count: usize = count.sum();
        let mut files = KVec::<File<A>>::with_capacity(count, GFP_KERNEL)?;
        let mut attributes =
            KVec::<*mut sys::attribute>::with_capacity(count + groups.len(), GFP_KERNEL)?;
        let mut raw_groups = KVec::<sys::attribute_group>::with_capacity(groups.len(), GFP_KERNEL)?;
        let mut list = KVec::with_capacity(groups.len() + 1, GFP_KERNEL)?;

        for group in groups {
            let mut raw = sys::attribute_group {
                name: group.directory.map_or(ptr::null(), CStr::as_char_ptr),
                ..Default::default()
            };
            raw.__bindgen_anon_2.attrs = attributes.as_mut_ptr().wrapping_add(attributes.len());
            list.push_within_capacity(raw_groups.as_ptr().wrapping_add(raw_groups.len()))?;
            raw_groups.push_within_capacity(raw)?;

            let read_only = group.read_only.iter().map(|name| (name, 0o444));
            let writable = group.writable.iter().map(|name| (name, 0o644));
            for (name, mode) in Iterator::chain(read_only, writable) {
                let slot = files.as_mut_ptr().wrapping_add(files.len());
                files.push_within_capacity(File {
                    attribute: Opaque::zeroed(),
                    name: name.to_str()?,
                    files: group.files.clone(),
                })?;
                let attribute = slot.cast::<sys::attribute>();
                // SAFETY: `slot` is the file just pushed, which starts with a `struct attribute`.
                unsafe { ((*attribute).name, (*attribute).mode) = (name.as_char_ptr(), mode) };
                set_callbacks(slot.cast());
                attributes.push_within_capacity(attribute)?;
            }
            attributes.push_within_capacity(ptr::null_mut())?;
        }
        list.push_within_capacity(ptr::null())?;
        Ok(Self {
            _files: files,
            _attributes: attributes,
            _groups: raw_groups,
            list,
        })
    }
}

/// A directory in `/sys/class`.
///
/// # Invariants
///
/// The pointer is a registered class from `class_create`.
pub struct Class(*mut sys::class);

// SAFETY: The driver core locks classes itself.
unsafe impl Send for Class {}
// SAFETY: As above.
unsafe impl Sync for Class {}

impl Class {
    /// Registers the class.
    pub fn new(name: &'static CStr) -> Result<Arc<Self>> {
        // SAFETY: `name` is a static C string.
        let class = from_err_ptr(unsafe { sys::class_create(name.as_char_ptr()) })?;
        // SAFETY: The class is valid and has no devices yet, so nothing reads `devnode`.
        unsafe { (*class).devnode = Some(sys::class_devnode) };
        // INVARIANT: Created above.
        Ok(Arc::new(Self(class), GFP_KERNEL)?)
    }
}

impl Drop for Class {
    fn drop(&mut self) {
        // SAFETY: The class is registered, by the type invariant. It has no devices, because each
        // `Device` holds a reference to `self`.
        unsafe { sys::class_destroy(self.0) };
    }
}

/// A device of a [`Class`].
///
/// # Invariants
///
/// `device` is registered, with the files of `_table`.
pub struct Device {
    device: *mut sys::device,
    _table: Table<sys::device_attribute>,
    _class: Arc<Class>,
}

// SAFETY: The driver core locks devices itself.
unsafe impl Send for Device {}
// SAFETY: As above.
unsafe impl Sync for Device {}

impl Device {
    /// Registers the device. Its files exist before the uevent is sent. With a `node`, the device
    /// also appears as `/dev/<class>/<name>`, which only root may open.
    pub fn new(
        class: &Arc<Class>,
        name: &CStr,
        node: Option<&crate::chardev::Node>,
        groups: &[Group],
    ) -> Result<Self> {
        // SAFETY: A `device_attribute` starts with a `struct attribute`, and the closure gets one
        // that is writable and inside a `File`.
        let mut table = unsafe {
            Table::new(groups, |attribute| {
                sys::device_attr_init(attribute, Some(File::show), Some(File::store))
            })
        }?;
        // SAFETY: The class is registered, and the table outlives the device's files.
        let device = from_err_ptr(unsafe {
            sys::device_create_with_groups(
                class.0,
                ptr::null_mut(),
                node.map_or(0, |node| node.number()),
                ptr::null_mut(),
                table.list.as_mut_ptr(),
                c"%s".as_char_ptr(),
                name.as_char_ptr(),
            )
        })?;
        // INVARIANT: Registered above.
        Ok(Self {
            device,
            _table: table,
            _class: class.clone(),
        })
    }

    fn kobject(&self) -> *mut sys::kobject {
        // SAFETY: `device` is valid, by the type invariant.
        unsafe { &raw mut (*self.device).kobj }
    }

    /// Wakes the tasks that `poll()` `file`. It may sleep.
    pub fn notify(&self, file: &CStr) {
        // SAFETY: The kobject is valid, and `file` is a C string.
        unsafe { sys::sysfs_notify(self.kobject(), ptr::null(), file.as_char_ptr()) };
    }

    /// Creates an empty directory under `device`.
    pub fn add_directory(device: &Arc<Self>, name: &CStr) -> Result<Directory> {
        // SAFETY: `device` keeps its kobject in sysfs.
        unsafe { Directory::new(device.kobject(), device.clone(), name, &[]) }
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        // SAFETY: `device` is registered, by the type invariant.
        unsafe { sys::device_unregister(self.device) };
    }
}

/// A directory under a [`Device`].
///
/// # Invariants
///
/// `kobject` is in sysfs, with no other files than those of `_table`.
pub struct Directory {
    kobject: *mut sys::kobject,
    _table: Table<sys::kobj_attribute>,
    _parent: Arc<dyn Send + Sync>,
}

// SAFETY: The kobject core does its own locking.
unsafe impl Send for Directory {}
// SAFETY: As above.
unsafe impl Sync for Directory {}

impl Directory {
    /// # Safety
    ///
    /// `parent` stays in sysfs for as long as `owner` lives.
    unsafe fn new(
        parent: *mut sys::kobject,
        owner: Arc<dyn Send + Sync>,
        name: &CStr,
        groups: &[Group],
    ) -> Result<Self> {
        // SAFETY: A `kobj_attribute` starts with a `struct attribute`, and the closure gets one
        // that is writable and inside a `File`.
        let table = unsafe {
            Table::new(groups, |attribute| {
                sys::kobj_attr_init(attribute, Some(File::show), Some(File::store))
            })
        }?;
        let list = table.list.as_ptr();
        // SAFETY: `parent` is valid, and `name` is a C string.
        let kobject = unsafe { sys::kobject_create_and_add(name.as_char_ptr(), parent) };
        if kobject.is_null() {
            return Err(ENOMEM);
        }
        // INVARIANT: Added above.
        let directory = Self {
            kobject,
            _table: table,
            _parent: owner,
        };
        // SAFETY: The kobject is in sysfs, and `drop` removes the files before it frees the table.
        to_result(unsafe { sys::sysfs_create_groups(kobject, list) })?;
        Ok(directory)
    }

    /// Creates a directory under `parent`, with the files of `groups`.
    pub fn add(parent: &Arc<Self>, name: &CStr, groups: &[Group]) -> Result<Self> {
        // SAFETY: `parent` keeps its kobject in sysfs.
        unsafe { Self::new(parent.kobject, parent.clone(), name, groups) }
    }
}

impl Drop for Directory {
    fn drop(&mut self) {
        // SAFETY: `kobject` is in sysfs, by the type invariant, and `self` owns a reference to it.
        unsafe {
            sys::kobject_del(self.kobject);
            sys::kobject_put(self.kobject);
        }
    }
}
