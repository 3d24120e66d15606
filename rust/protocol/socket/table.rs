// SPDX-License-Identifier: GPL-2.0

//! A channel's connections by number. It grows in small steps, since it cannot wait for memory.

use super::{Connection, Owner, MAX_PER_NODE};

const BLOCK: usize = 256;

/// A connection's number in its channel. A later connection can have the same one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Id(u16);

enum Slot<O: Owner> {
    /// With the next free slot.
    Free(Option<Id>),
    Used(O::Boxed<Connection<O>>),
}

impl<O: Owner> Default for Slot<O> {
    fn default() -> Self {
        Self::Free(None)
    }
}

type Block<O> = Option<<O as Owner>::Slice<Slot<O>>>;

pub(super) struct Table<O: Owner> {
    blocks: Option<O::Slice<Block<O>>>,
    /// No slot from this one on has been used.
    len: usize,
    free: Option<Id>,
}

impl<O: Owner> Table<O> {
    pub(super) fn new() -> Self {
        Self {
            blocks: None,
            len: 0,
            free: None,
        }
    }

    pub(super) fn ids(&self) -> impl Iterator<Item = Id> + 'static {
        (0..self.len).map(|index| Id(index as u16))
    }

    #[inline]
    pub(super) fn get(&self, Id(index): Id) -> Option<&Connection<O>> {
        let block = self.blocks.as_ref()?.get(usize::from(index) / BLOCK)?;
        match block.as_ref()?.get(usize::from(index) % BLOCK)? {
            Slot::Used(connection) => Some(connection),
            Slot::Free(_) => None,
        }
    }

    #[inline]
    fn slot(&mut self, Id(index): Id) -> Option<&mut Slot<O>> {
        let block = self.blocks.as_mut()?.get_mut(usize::from(index) / BLOCK)?;
        block.as_mut()?.get_mut(usize::from(index) % BLOCK)
    }

    #[inline]
    pub(super) fn get_mut(&mut self, id: Id) -> Option<&mut Connection<O>> {
        match self.slot(id)? {
            Slot::Used(connection) => Some(connection),
            Slot::Free(_) => None,
        }
    }

    fn add_slot(&mut self, owner: &O) -> Option<Id> {
        let id = (self.len < MAX_PER_NODE).then_some(Id(self.len as u16))?;
        let (number, old) = (
            self.len / BLOCK,
            self.blocks.as_deref_mut().unwrap_or(&mut []),
        );
        if number == old.len() {
            let mut blocks = owner.slice(number.max(1) * 4)?;
            blocks[..number].swap_with_slice(old);
            self.blocks = Some(blocks);
        }
        let block = self.blocks.as_mut()?.get_mut(number)?;
        if block.is_none() {
            *block = Some(owner.slice(BLOCK)?);
        }
        self.len += 1;
        Some(id)
    }

    /// Fails if memory is short, or the table is full.
    pub(super) fn insert(&mut self, connection: O::Boxed<Connection<O>>) -> Option<Id> {
        let id = self.free.or_else(|| self.add_slot(&connection.owner))?;
        if let Slot::Free(next) = core::mem::replace(self.slot(id)?, Slot::Used(connection)) {
            self.free = next;
        }
        Some(id)
    }

    pub(super) fn remove(&mut self, id: Id) {
        let next = self.free;
        if let Some(slot @ Slot::Used(_)) = self.slot(id) {
            *slot = Slot::Free(next);
            self.free = Some(id);
        }
    }
}
