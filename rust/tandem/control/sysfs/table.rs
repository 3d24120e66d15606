// SPDX-License-Identifier: GPL-2.0

//! Declaring a directory's files as a table, so that each name is written once.

use kernel::{prelude::*, sync::Arc};
use rdma_support::sysfs::{Files, Group};

/// The names of a directory and its files. [`Files`] reads and writes them.
pub(super) trait Table: Files + Sized {
    /// `None` puts the files directly in the parent directory.
    const DIRECTORY: Option<&CStr>;
    const READ_ONLY: &[&CStr];
    const WRITABLE: &[&CStr] = &[];

    fn add_to(self, groups: &mut KVec<Group>) -> Result {
        let group = Group {
            directory: Self::DIRECTORY,
            read_only: Self::READ_ONLY,
            writable: Self::WRITABLE,
            files: Arc::new(self, GFP_KERNEL)?,
        };
        Ok(groups.push(group, GFP_KERNEL)?)
    }
}

/// Implements [`Table`] and [`Files`] for a type.
///
/// - `source` is evaluated on each read, and gives an `Option`. With `None`, every file is empty.
///   Otherwise the content is bound to the pattern after `show`.
/// - Each file has a name, and an expression that implements `Display`.
/// - A writable file also names a method `fn(&self, file: &str, value: &[u8]) -> Result`.
macro_rules! table {
    (
        for $type:ty, directory: $directory:expr,
        source: |$files:ident| $source:expr,
        show: |$binding:pat_param|
        read_only { $($name:expr => $value:expr,)* }
        $(writable { $($writable:literal => $current:expr, store: $store:ident,)* })?
    ) => {
        impl $crate::control::sysfs::table::Table for $type {
            const DIRECTORY: Option<&CStr> = $directory;
            const READ_ONLY: &[&CStr] = &[$(kernel::c_str!($name)),*];
            $(const WRITABLE: &[&CStr] = &[$(kernel::c_str!($writable)),*];)?
        }

        impl rdma_support::sysfs::Files for $type {
            fn show(&self, file: &str, out: &mut dyn core::fmt::Write) -> Result {
                let $files = self;
                let Some($binding) = $source else {
                    return Ok(());
                };
                match file {
                    $(_ if file == $name => write!(out, "{}", $value)?,)*
                    $($($writable => write!(out, "{}", $current)?,)*)?
                    _ => return Err(ENOENT),
                }
                Ok(())
            }

            $(fn store(&self, file: &str, value: &[u8]) -> Result {
                match file {
                    $($writable => self.$store(file, value),)*
                    _ => Err(EACCES),
                }
            })?
        }
    };
}
pub(super) use table;
