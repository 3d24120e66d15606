// SPDX-License-Identifier: GPL-2.0

//! The error numbers that Tandem uses and that Linux 7.2's `kernel::prelude` lacks.
//!
//! Import them by name. In a pattern, a name that is not in scope is a variable, which matches
//! every error.

macro_rules! errnos {
    ($($name:ident),* $(,)?) => {$(
        #[doc = concat!("The kernel's `", stringify!($name), "`.")]
        #[cfg(kernel_has_all_errnos)]
        pub const $name: kernel::error::Error = kernel::error::code::$name;

        #[doc = concat!("The kernel's `", stringify!($name), "`.")]
        #[cfg(not(kernel_has_all_errnos))]
        pub const $name: kernel::error::Error = stand_in::<{ kernel::bindings::$name }>();
    )*};
}

errnos! {
    EADDRINUSE, EADDRNOTAVAIL, EAFNOSUPPORT, EALREADY, ECONNABORTED, ECONNREFUSED, ECONNRESET,
    EDEADLK, EHOSTUNREACH, EINPROGRESS, EISCONN, EKEYREVOKED, ENETDOWN, ENETUNREACH, ENOBUFS,
    ENODATA, ENOKEY, ENOPROTOOPT, ENOTCONN, EOPNOTSUPP, EPROTO, ESHUTDOWN,
}

/// `Error::from_errno` is not `const`, and a pattern needs a constant.
#[cfg(not(kernel_has_all_errnos))]
const fn stand_in<const NUMBER: u32>() -> kernel::error::Error {
    use core::mem::transmute;
    use kernel::{bindings, error::code::EINVAL, error::Error};

    const {
        assert!(NUMBER >= 1 && NUMBER <= bindings::MAX_ERRNO);
        // SAFETY: The compiler evaluates this, and fails unless `EINVAL` is four initialised bytes.
        assert!(unsafe { transmute::<Error, i32>(EINVAL) } == -(bindings::EINVAL as i32));
    }
    // SAFETY: As asserted above, an `Error` is the negated number, and this one is in range.
    unsafe { transmute::<i32, Error>(-(NUMBER as i32)) }
}
