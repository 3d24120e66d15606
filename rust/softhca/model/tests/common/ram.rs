// SPDX-License-Identifier: GPL-2.0

//! A host's memory, and a [`Bus`] that checks each access to it.

use softhca_model::bus::{Bus, DmaBuffer};
use softhca_model::error::{Denied, Result};
use softhca_model::owner::Owner;
use std::{cell::RefCell, ops::Range, rc::Rc};

pub const PAGE_SIZE: usize = 4096;

#[derive(Clone, Copy, Debug, Default)]
pub struct Buffer {
    pub address: u64,
    pub len: usize,
}

impl Buffer {
    pub fn range(self) -> Range<usize> {
        self.address as usize..self.address as usize + self.len
    }
}

impl DmaBuffer for Buffer {
    fn address(&self) -> u64 {
        self.address
    }

    fn size(&self) -> usize {
        self.len
    }
}

/// Why the adapter may access some memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reason {
    /// The work request with this ID names the memory in an SGE.
    Request(u64),
    /// The work request with this ID registers the memory, and has not completed.
    Registering(u64),
    /// The memory is registered with this key.
    Registered(u32),
    /// The memory is in a program's region, which no invalidation ends.
    Pinned,
}

pub struct Grant {
    pub reason: Reason,
    pub range: Range<usize>,
    pub read: bool,
    pub write: bool,
}

/// A DMA address is an index into `bytes`.
#[derive(Default)]
pub struct Ram {
    pub bytes: Vec<u8>,
    pub grants: Vec<Grant>,
    /// How many bytes the adapter has written.
    pub written: usize,
}

impl Ram {
    /// Leaves a gap before the buffer, so that an overrun cannot land in a neighbour.
    pub fn allocate(&mut self, len: usize, alignment: usize) -> Buffer {
        let start = (self.bytes.len() + 1).next_multiple_of(alignment);
        self.bytes.resize(start + len, 0xee);
        let address = start as u64;
        Buffer { address, len }
    }

    pub fn revoke(&mut self, reason: Reason) {
        self.grants.retain(|grant| grant.reason != reason);
    }

    /// Fails for an address beyond the memory, as the driver does. Panics if no grant allows the
    /// access.
    fn access(
        &mut self,
        buffer: &Buffer,
        offset: usize,
        len: usize,
        write: bool,
    ) -> Result<&mut [u8], Denied> {
        assert!(offset + len <= buffer.len, "an access overruns {buffer:x?}");
        let start = buffer.address as usize + offset;
        let range = start..start + len;
        let bytes = self.bytes.get_mut(range.clone()).ok_or(Denied)?;
        let granted = self.grants.iter().any(|grant| {
            let inside = grant.range.start <= range.start && range.end <= grant.range.end;
            inside && if write { grant.write } else { grant.read }
        });
        assert!(granted, "no grant for {range:x?} (write: {write})");
        Ok(bytes)
    }
}

pub struct TestBus(pub Rc<RefCell<Ram>>);

impl Bus for TestBus {
    const PAGE_SIZE: usize = PAGE_SIZE;

    type DmaBuffer = Buffer;
    /// An index into `Host::qps`.
    type QpHandle = usize;
    type CqHandle = ();
    type SrqHandle = ();
    type PinnedPages = Vec<Buffer>;
    type Box<T> = Box<T>;
    type Array<T> = Vec<T>;

    fn new_array<T: Default>(_: Owner, len: usize) -> Result<Vec<T>> {
        Ok((0..len).map(|_| T::default()).collect())
    }

    fn read(&self, buffer: &Buffer, offset: usize, to: &mut [u8]) -> Result<(), Denied> {
        let mut ram = self.0.borrow_mut();
        to.copy_from_slice(ram.access(buffer, offset, to.len(), false)?);
        Ok(())
    }

    fn write(&self, buffer: &Buffer, offset: usize, from: &[u8]) -> Result<(), Denied> {
        let mut ram = self.0.borrow_mut();
        ram.access(buffer, offset, from.len(), true)?
            .copy_from_slice(from);
        ram.written += from.len();
        Ok(())
    }
}
