// SPDX-License-Identifier: GPL-2.0

//! Short strings that need no allocation.

use core::{fmt, ops::Deref};

/// A string of up to `N` bytes, stored inline. Longer text is truncated.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Text<const N: usize> {
    bytes: [u8; N],
    len: usize,
}

impl<const N: usize> Text<N> {
    /// The empty text.
    pub const EMPTY: Self = Self {
        bytes: [0; N],
        len: 0,
    };

    /// Formats `value`.
    pub fn new(value: impl fmt::Display) -> Self {
        let mut text = Self::EMPTY;
        // Writing fails only when the buffer is full, which just truncates the text.
        let _ = fmt::write(&mut text, format_args!("{value}"));
        text
    }

    /// Copies a C array up to its first NUL, escaping unprintable characters.
    pub fn from_c_array(array: &[u8]) -> Self {
        let name = array.split(|&byte| byte == 0).next().unwrap_or_default();
        Self::new(name.escape_ascii())
    }
}

impl<const N: usize> fmt::Write for Text<N> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let room = &mut self.bytes[self.len..];
        let fits = (0..=text.len().min(room.len())).rfind(|&end| text.is_char_boundary(end));
        let fits = fits.unwrap_or(0);
        room[..fits].copy_from_slice(&text.as_bytes()[..fits]);
        self.len += fits;
        (fits == text.len()).then_some(()).ok_or(fmt::Error)
    }
}

impl<const N: usize> Deref for Text<N> {
    type Target = str;

    fn deref(&self) -> &str {
        core::str::from_utf8(&self.bytes[..self.len]).unwrap_or_default()
    }
}

impl<const N: usize> fmt::Display for Text<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self)
    }
}

impl<const N: usize> kernel::fmt::Display for Text<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self)
    }
}

impl<const N: usize> fmt::Debug for Text<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}
