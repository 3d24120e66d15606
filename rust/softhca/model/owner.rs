// SPDX-License-Identifier: GPL-2.0

//! Who an object belongs to, and how many objects each owner may have.

/// The side that created an object. Each has its own share of every limit, so that programs cannot
/// take what the kernel's consumers need.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    /// A consumer in the kernel.
    Kernel,
    /// A program in user space, which is not trusted.
    Program,
}

impl Owner {
    /// The number of variants.
    pub const COUNT: usize = 2;
}

/// Counts the objects of one kind. Each owner may have `EACH`.
#[derive(Default)]
pub struct Quota<const EACH: u32>([u32; Owner::COUNT]);

impl<const EACH: u32> Quota<EACH> {
    /// Counts one more object. Returns false instead if `owner` has its share.
    #[must_use]
    pub fn take(&mut self, owner: Owner) -> bool {
        let count = &mut self.0[owner as usize];
        let has_room = *count < EACH;
        *count += u32::from(has_room);
        has_room
    }

    /// Undoes a successful [`Self::take`].
    pub fn give_back(&mut self, owner: Owner) {
        self.0[owner as usize] -= 1;
    }
}
