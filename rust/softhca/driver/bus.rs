// SPDX-License-Identifier: GPL-2.0

//! The model's [`Bus`], in the kernel.

use super::dma::{DmaBuffer, DmaSpace};
use super::{charge::Charge, pinned::PinnedPages};
use core::ops::{Deref, DerefMut};
use kernel::alloc::flags::{GFP_KERNEL_ACCOUNT, __GFP_NOWARN};
use kernel::alloc::{Allocator, Flags};
use kernel::prelude::*;
use rdma_sys as c;
use softhca_model::{bus::Bus, error, error::Denied, owner::Owner};

pub(super) type Adapter = softhca_model::adapter::Adapter<KernelBus>;
pub(super) type Qp = softhca_model::qp::Qp<KernelBus>;

/// The `ib_cq` of one of the adapter's completion queues.
#[derive(Clone, Copy)]
pub(super) struct CqHandle(pub(super) *mut c::ib_cq);

/// The `ib_qp` of one of the adapter's queue pairs.
#[derive(Clone, Copy)]
pub(super) struct QpHandle(pub(super) *mut c::ib_qp);

/// The `ib_srq` of one of the adapter's shared receive queues.
#[derive(Clone, Copy)]
pub(super) struct SrqHandle(pub(super) *mut c::ib_srq);

// SAFETY: Any thread may use an `ib_srq`.
unsafe impl Send for SrqHandle {}
// SAFETY: Any thread may use an `ib_cq`.
unsafe impl Send for CqHandle {}
// SAFETY: Any thread may use an `ib_qp`.
unsafe impl Send for QpHandle {}

/// An array of the model. Dropping it may sleep.
pub(super) enum Array<T> {
    Kernel(KVVec<T>),
    /// `kmalloc` would round the size up to a power of two, beyond the charge.
    Program {
        items: VVec<T>,
        _charge: Charge,
    },
}

impl<T> Deref for Array<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        match self {
            Self::Kernel(items) => items,
            Self::Program { items, .. } => items,
        }
    }
}

impl<T> DerefMut for Array<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        match self {
            Self::Kernel(items) => items,
            Self::Program { items, .. } => items,
        }
    }
}

fn default_values<T: Default, A: Allocator>(len: usize, flags: Flags) -> error::Result<Vec<T, A>> {
    let mut items = Vec::with_capacity(len, flags).or(Err(error::Error::NoMemory))?;
    (0..len)
        .try_for_each(|_| items.push_within_capacity(T::default()))
        .or(Err(error::Error::NoMemory))?;
    Ok(items)
}

/// Boxes an object of the model.
pub(super) fn boxed<T>(object: T) -> error::Result<KBox<T>> {
    KBox::new(object, GFP_KERNEL).or(Err(error::Error::NoMemory))
}

pub(super) struct KernelBus(pub(super) DmaSpace);

impl Bus for KernelBus {
    const PAGE_SIZE: usize = kernel::page::PAGE_SIZE;

    type DmaBuffer = DmaBuffer;
    type QpHandle = QpHandle;
    type CqHandle = CqHandle;
    type SrqHandle = SrqHandle;
    type PinnedPages = PinnedPages;
    type Box<T> = KBox<T>;
    type Array<T> = Array<T>;

    fn new_array<T: Default>(owner: Owner, len: usize) -> error::Result<Array<T>> {
        Ok(match owner {
            Owner::Kernel => Array::Kernel(default_values(len, GFP_KERNEL)?),
            Owner::Program => Array::Program {
                _charge: Charge::new(len.saturating_mul(size_of::<T>()).div_ceil(Self::PAGE_SIZE))?,
                items: default_values(len, GFP_KERNEL_ACCOUNT | __GFP_NOWARN)?,
            },
        })
    }

    fn read(&self, buffer: &DmaBuffer, offset: usize, to: &mut [u8]) -> Result<(), Denied> {
        buffer.read(&self.0, offset, to)
    }

    fn write(&self, buffer: &DmaBuffer, offset: usize, from: &[u8]) -> Result<(), Denied> {
        buffer.write(&self.0, offset, from)
    }
}
