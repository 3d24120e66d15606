// SPDX-License-Identifier: GPL-2.0

//! Reading data from where the adapter put it.
//!
//! An inbox keeps room for all that arrives. But it can leave long data in its frame, and note a *loan*
//! of that frame instead. The room stays unwritten, so that a loan can always be ended with a copy.

use core::ops::{Deref, DerefMut};

/// The most loans of one inbox. Their table then fits in a page.
pub const LOANS: usize = 96;

/// The bytes `start..end` of `frame` belong at `position` in the inbox.
#[derive(Clone)]
pub struct Loan<F> {
    position: u64,
    start: u32,
    end: u32,
    frame: F,
}

impl<F: Deref<Target = [u8]> + Clone> Loan<F> {
    /// A loan of `data`, which belongs at `position`, if it lies in `frame` and is worth one. It holds
    /// part of a message of `message` bytes. Short messages are cheaper to copy all at once.
    #[inline]
    pub fn of(frame: &F, data: &[u8], position: u64, message: usize) -> Option<Self> {
        let start = data.as_ptr().addr().checked_sub(frame.as_ptr().addr())?;
        let end = start + data.len();
        (end <= frame.len() && data.len().min(message) > frame.len() / 16).then(|| Self {
            position,
            start: start as u32,
            end: end as u32,
            frame: frame.clone(),
        })
    }

    /// Where its bytes belong.
    #[inline]
    pub fn position(&self) -> u64 {
        self.position
    }

    #[inline]
    fn end(&self) -> u64 {
        self.position + u64::from(self.end - self.start)
    }

    /// Its bytes from `position` on, or all if they start later.
    #[inline]
    pub fn bytes_from(&self, position: u64) -> &[u8] {
        let start = self.start as usize + position.saturating_sub(self.position) as usize;
        self.frame.get(start..self.end as usize).unwrap_or(&[])
    }
}

/// Where some bytes of an inbox are.
pub enum Place<'a> {
    /// In a frame.
    Lent(&'a [u8]),
    /// This many are in the inbox's own memory.
    Own(usize),
}

/// An inbox's loans by position, in a table of [`LOANS`] slots.
pub struct Loans<T> {
    table: T,
    first: usize,
    len: usize,
}

impl<F, T> Loans<T>
where
    F: Deref<Target = [u8]> + Clone + 'static,
    T: DerefMut<Target = [Option<Loan<F>>]>,
{
    /// The slots of `table` are empty.
    pub fn new(table: T) -> Self {
        Self {
            table,
            first: 0,
            len: 0,
        }
    }

    /// Whether there is no loan.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline]
    fn get(&self, index: usize) -> Option<&Loan<F>> {
        self.table.get((self.first + index) % LOANS)?.as_ref()
    }

    /// Adds a loan that follows all others. Returns whether there was a slot for it.
    #[inline]
    pub fn push(&mut self, loan: Loan<F>) -> bool {
        let slot = self.table.get_mut((self.first + self.len) % LOANS);
        let is_added = slot.filter(|it| it.is_none()).map(|it| *it = Some(loan));
        self.len += usize::from(is_added.is_some());
        is_added.is_some()
    }

    /// Where the first of the `len` bytes from `position` on are.
    #[inline(never)]
    pub fn find(&self, position: u64, len: usize) -> Place<'_> {
        let mut loans = (0..self.len).map_while(|index| self.get(index));
        match loans.find(|loan| position < loan.end()) {
            None => Place::Own(len),
            Some(loan) if position < loan.position => {
                Place::Own(len.min((loan.position - position) as usize))
            }
            Some(loan) => {
                let bytes = loan.bytes_from(position);
                Place::Lent(&bytes[..len.min(bytes.len())])
            }
        }
    }

    /// Removes the oldest loan, if it ends at or before `position`.
    #[inline]
    pub fn pop_before(&mut self, position: u64) -> Option<Loan<F>> {
        let loan = (self.table.get_mut(self.first)?).take_if(|loan| loan.end() <= position)?;
        (self.first, self.len) = ((self.first + 1) % LOANS, self.len - 1);
        Some(loan)
    }

    /// Ends the loans of bytes before `position`, which have been read.
    #[inline(never)]
    pub fn release(&mut self, position: u64) {
        while self.pop_before(position).is_some() {}
    }

    /// Ends the loans of bytes from `position` on, which are dropped.
    pub fn truncate(&mut self, position: u64) {
        while let Some(last) = self.len.checked_sub(1) {
            let slot = &mut self.table[(self.first + last) % LOANS];
            if let Some(loan) = slot.as_mut().filter(|it| it.position < position) {
                loan.end -= loan.end().saturating_sub(position) as u32;
                return;
            }
            (*slot, self.len) = (None, last);
        }
    }
}
