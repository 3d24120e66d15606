// SPDX-License-Identifier: GPL-2.0

//! Cursors over big-endian fields.

use crate::packet::Malformed;

/// The bytes that are still to be read.
pub(crate) struct Reader<'a>(pub(crate) &'a [u8]);

impl Reader<'_> {
    pub(crate) fn take<const N: usize>(&mut self) -> Result<[u8; N], Malformed> {
        let (field, rest) = self.0.split_first_chunk().ok_or(Malformed::Length)?;
        self.0 = rest;
        Ok(*field)
    }

    pub(crate) fn u16(&mut self) -> Result<u16, Malformed> {
        self.take().map(u16::from_be_bytes)
    }

    pub(crate) fn u32(&mut self) -> Result<u32, Malformed> {
        self.take().map(u32::from_be_bytes)
    }

    pub(crate) fn u64(&mut self) -> Result<u64, Malformed> {
        self.take().map(u64::from_be_bytes)
    }

    /// Reads a byte and the 24-bit number after it.
    pub(crate) fn u8_u24(&mut self) -> Result<(u8, u32), Malformed> {
        let [byte, high, middle, low] = self.take()?;
        Ok((byte, u32::from_be_bytes([0, high, middle, low])))
    }
}

/// Appends to a buffer that the caller has made long enough.
pub(crate) struct Writer<'a> {
    pub(crate) buffer: &'a mut [u8],
    pub(crate) len: usize,
}

impl Writer<'_> {
    pub(crate) fn put<const N: usize>(&mut self, field: [u8; N]) {
        self.buffer[self.len..][..N].copy_from_slice(&field);
        self.len += N;
    }

    /// Writes a byte and the low 24 bits of `number`.
    pub(crate) fn u8_u24(&mut self, byte: u8, number: u32) {
        let [_, high, middle, low] = number.to_be_bytes();
        self.put([byte, high, middle, low]);
    }
}
