// SPDX-License-Identifier: GPL-2.0

//! The model's [`Bus`], in the kernel.

use super::dma::{DmaBuffer, DmaSpace};
use kernel::prelude::*;
use rdma_sys as c;
use softhca_model::{bus::Bus, error, error::Denied};

pub(super) type Adapter = softhca_model::adapter::Adapter<KernelBus>;
pub(super) type Qp = softhca_model::qp::Qp<KernelBus>;

/// The `ib_cq` of one of the adapter's completion queues.
#[derive(Clone, Copy)]
pub(super) struct CqHandle(pub(super) *mut c::ib_cq);

/// The `ib_qp` of one of the adapter's queue pairs.
#[derive(Clone, Copy)]
pub(super) struct QpHandle(pub(super) *mut c::ib_qp);

// SAFETY: Any thread may use an `ib_cq`.
unsafe impl Send for CqHandle {}
// SAFETY: Any thread may use an `ib_qp`.
unsafe impl Send for QpHandle {}

pub(super) struct KernelBus(pub(super) DmaSpace);

impl Bus for KernelBus {
    const PAGE_SIZE: usize = kernel::page::PAGE_SIZE;

    type DmaBuffer = DmaBuffer;
    type QpHandle = QpHandle;
    type CqHandle = CqHandle;
    type Box<T> = KBox<T>;
    type Array<T> = KVVec<T>;

    fn new_array<T: Default>(len: usize) -> error::Result<KVVec<T>> {
        let mut array = KVVec::with_capacity(len, GFP_KERNEL).or(Err(error::Error::NoMemory))?;
        (0..len)
            .try_for_each(|_| array.push_within_capacity(T::default()))
            .or(Err(error::Error::NoMemory))?;
        Ok(array)
    }

    fn read(&self, buffer: &DmaBuffer, offset: usize, to: &mut [u8]) -> Result<(), Denied> {
        buffer.read(&self.0, offset, to)
    }

    fn write(&self, buffer: &DmaBuffer, offset: usize, from: &[u8]) -> Result<(), Denied> {
        buffer.write(&self.0, offset, from)
    }
}
