// SPDX-License-Identifier: GPL-2.0

//! Macros for the whole crate.

/// Implements `core::fmt::Display`, and also `kernel::fmt::Display`, which `pr_info!` needs.
macro_rules! display {
    ($(<$($generic:ident),*>)? for $type:ty, |$value:ident, $f:ident| $body:expr) => {
        impl$(<$($generic),*>)? core::fmt::Display for $type {
            fn fmt(&self, $f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                let $value = self;
                $body
            }
        }

        impl$(<$($generic),*>)? kernel::fmt::Display for $type {
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                core::fmt::Display::fmt(self, f)
            }
        }
    };
}

/// A string for use in an `Error`, stored in `rust_rdma.ko`.
///
/// Generic and inline code is compiled into the module that calls it, together with its string
/// literals. An error can outlive that module, so its text must be in a `static` of this crate.
macro_rules! phrase {
    ($text:literal) => {{
        static TEXT: &str = $text;
        $crate::runtime::Phrase(&TEXT)
    }};
}

/// A `Cause::Mismatch` whose text is a `phrase!`.
macro_rules! mismatch {
    ($text:literal) => {
        $crate::runtime::Cause::Mismatch(phrase!($text).0)
    };
}
