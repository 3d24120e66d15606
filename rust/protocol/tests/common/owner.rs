// SPDX-License-Identifier: GPL-2.0

//! An owner of a socket's connection that counts its memory and its wake-ups, and fails on request.

use super::{adapter::Frame, Dice, Seed};
use std::{
    cell::{Cell, RefCell},
    ops::{Deref, DerefMut},
    rc::Rc,
};
use tandem_protocol::socket::{self, Error, Events, Urgency, PAGE};

/// How many in a hundred of a node's calls fail.
#[derive(Clone, Copy, Debug, Default)]
pub struct Odds {
    pub allocate: usize,
    pub reserve: usize,
    pub insist: usize,
}

/// What the owners of one node share.
pub struct Shortage {
    pub odds: Cell<Odds>,
    dice: RefCell<Seed>,
}

impl Shortage {
    pub fn new(seed: u64) -> Rc<Self> {
        let (odds, dice) = (Cell::default(), RefCell::new(Seed(seed)));
        Rc::new(Self { odds, dice })
    }

    fn spares(&self, odds: impl FnOnce(Odds) -> usize) -> bool {
        self.dice.borrow_mut().roll(100) >= odds(self.odds.get())
    }
}

type Count = Rc<Cell<usize>>;

/// A value that adds to a count while it exists.
pub struct Counted<T: ?Sized>(Box<T>, Count, usize);

fn counted<T: ?Sized>(value: Box<T>, count: &Count, amount: usize) -> Counted<T> {
    count.set(count.get() + amount);
    Counted(value, count.clone(), amount)
}

impl<T: ?Sized> Drop for Counted<T> {
    fn drop(&mut self) {
        self.1.set(self.1.get() - self.2);
    }
}

impl<T: ?Sized> Deref for Counted<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: ?Sized> DerefMut for Counted<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0
    }
}

/// What one connection holds, and what its program has been told. It outlives the connection.
#[derive(Default)]
pub struct Account {
    pub boxes: Count,
    pub pages: Count,
    /// The items of its slices. The first connection also pays for the channel's table.
    pub items: Count,
    pub reserved: Cell<usize>,
    pub is_attached: Cell<bool>,
    /// The program sets these before it sleeps, and a wake-up clears them.
    pub reader_sleeps: Cell<bool>,
    pub writer_sleeps: Cell<bool>,
    pub error: Cell<Option<Error>>,
}

impl Account {
    /// A page, as a program gets that may wait for it.
    pub fn page(&self, len: usize) -> Counted<[u8]> {
        counted(vec![0xa5; len].into(), &self.pages, len / PAGE)
    }
}

pub struct Owner {
    pub account: Rc<Account>,
    shortage: Rc<Shortage>,
}

impl Owner {
    pub fn new(shortage: &Rc<Shortage>, is_attached: bool) -> Self {
        let (account, shortage) = (Rc::<Account>::default(), shortage.clone());
        account.is_attached.set(is_attached);
        Self { account, shortage }
    }

    fn allocate<T>(&self, make: impl FnOnce() -> T) -> Option<T> {
        self.shortage.spares(|it| it.allocate).then(make)
    }

    fn take(&self, len: usize, odds: impl FnOnce(Odds) -> usize) -> bool {
        let (is_granted, reserved) = (self.shortage.spares(odds), &self.account.reserved);
        reserved.set(reserved.get() + usize::from(is_granted) * len);
        is_granted
    }
}

impl socket::Owner for Owner {
    type Boxed<T> = Counted<T>;
    type Slice<T> = Counted<[T]>;
    type Page = Counted<[u8]>;
    type Frame = Frame;

    fn boxed<T>(self, make: impl FnOnce(Self) -> T) -> Option<Counted<T>> {
        let count = self.allocate(|| self.account.boxes.clone())?;
        Some(counted(Box::new(make(self)), &count, 1))
    }

    fn slice<T: Default>(&self, len: usize) -> Option<Counted<[T]>> {
        let items = (0..len).map(|_| T::default());
        self.allocate(|| counted(items.collect(), &self.account.items, len))
    }

    fn page(&self, len: usize, _: Urgency) -> Option<Self::Page> {
        self.allocate(|| self.account.page(len))
    }

    fn reserve(&mut self, len: usize) -> bool {
        self.take(len, |it| it.reserve)
    }

    fn insist(&mut self, len: usize, _: Urgency) -> bool {
        self.take(len, |it| it.insist)
    }

    fn unreserve(&mut self, len: usize) {
        let left = self.account.reserved.get().checked_sub(len);
        self.account.reserved.set(left.expect("never reserved"));
    }

    fn is_attached(&self) -> bool {
        self.account.is_attached.get()
    }

    fn wake(&self, events: Events) {
        if events != Events::WRITABLE {
            self.account.reader_sleeps.set(false);
        }
        if events != Events::READABLE {
            self.account.writer_sleeps.set(false);
        }
    }

    fn fail(&self, error: Error) {
        assert!(self.is_attached());
        assert_eq!(self.account.error.replace(Some(error)), None);
    }
}
