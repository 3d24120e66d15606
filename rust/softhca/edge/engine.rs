// SPDX-License-Identifier: GPL-2.0

//! The adapter's lock, and the worker that transmits its packets and calls its consumers.
//!
//! Verbs only queue work, because consumers call them under their own locks and with interrupts
//! off. Arriving packets are handled at once, in the netdev's softirq.

use super::cable::{crc32, Netdev};
use super::consumer::{self, DeviceHandle};
use super::dma::Bus;
use crate::adapter::limits::{Limits, MAX_PORTS};
use crate::adapter::{management::Node, port::PortId, Adapter, Delivery, Nanos};
use kernel::{
    new_mutex, new_spinlock_irq,
    prelude::*,
    sync::{lock::spinlock::SpinLockIrqGuard, Arc, Mutex, SpinLockIrq},
    time::{ClockSource, Delta, Monotonic},
};
use rdma_support::worker::{Job, Waker};
use softhca_wire::{Packet, PacketBuffer, MAX_PACKET};

/// How many packets, and then how many reports, one run handles.
const BATCH: usize = 32;

pub(super) fn now() -> Nanos {
    Monotonic::ktime_get() as Nanos
}

/// # Invariants
///
/// An object that the adapter has a handle of is alive. A report is taken and delivered under one
/// hold of `reporting`, which is taken in turn before the object is freed. `reporting` holds the
/// device only while that is registered.
#[pin_data]
pub(super) struct Hca {
    #[pin]
    adapter: SpinLockIrq<Adapter>,
    #[pin]
    pub(super) reporting: Mutex<Option<DeviceHandle>>,
    pub(super) limits: Limits,
    waker: Waker,
}

impl Hca {
    #[inline(never)]
    pub(super) fn new(
        node: Node,
        ports: usize,
        bus: Bus,
        limits: Limits,
        waker: Waker,
    ) -> Result<Arc<Self>> {
        let adapter = Adapter::new(node, ports, bus)?;
        let hca = pin_init!(Self {
            adapter <- new_spinlock_irq!(adapter),
            reporting <- new_mutex!(None),
            limits,
            waker,
        });
        Arc::pin_init(hca, GFP_KERNEL)
    }

    /// For what gives the worker nothing to do. Otherwise use [`Self::change`].
    pub(super) fn lock(&self) -> SpinLockIrqGuard<'_, Adapter> {
        self.adapter.lock()
    }

    pub(super) fn change<T>(&self, change: impl FnOnce(&mut Adapter) -> T) -> T {
        let mut adapter = self.lock();
        let result = change(&mut adapter);
        let has_work = adapter.has_work();
        drop(adapter);
        if has_work {
            self.waker.wake();
        }
        result
    }

    /// Takes a handle out of the adapter, and waits for any handler that was called through it.
    /// What `retire` returns is dropped where that may sleep.
    pub(super) fn retire<T>(&self, retire: impl FnOnce(&mut Adapter) -> T) {
        let _reporting = self.reporting.lock();
        drop(self.change(retire));
    }
}

pub(super) struct Engine {
    hca: Arc<Hca>,
    netdevs: [Option<Netdev>; MAX_PORTS],
    packet: KBox<[u8; MAX_PACKET]>,
}

impl Engine {
    pub(super) fn new(hca: Arc<Hca>, netdevs: &[Option<Netdev>]) -> Result<Self> {
        Ok(Self {
            hca,
            netdevs: core::array::from_fn(|index| *netdevs.get(index)?),
            packet: KBox::init(pin_init::init_zeroed(), GFP_KERNEL)?,
        })
    }

    fn train(&self) -> Option<PortId> {
        let port = self.hca.lock().next_training()?;
        self.netdevs[port.index()].inspect(Netdev::send_training);
        Some(port)
    }

    fn transmit(&mut self) -> Option<()> {
        let mut buffer = PacketBuffer::new(&mut self.packet);
        let Delivery {
            port,
            cable,
            loopback,
        } = self.hca.lock().transmit(&mut buffer, now())?;
        let bytes = buffer.finish(crc32);
        if cable && !self.netdevs[port.index()].is_some_and(|netdev| netdev.send_packet(bytes)) {
            self.hca.lock().shared.ports[port].counters.send_discards += 1;
        }
        if let Some(Ok(packet)) = loopback.then(|| Packet::decode(bytes, crc32)) {
            self.hca.lock().deliver(port, &packet, now());
        }
        Some(())
    }

    fn report(&self) -> Option<()> {
        let device = self.hca.reporting.lock();
        let report = self.hca.lock().next_report()?;
        // SAFETY: By the invariant of `Hca` the objects are alive, and stay so while we hold
        // `reporting`.
        unsafe { consumer::report(device.as_ref(), report) };
        Some(())
    }
}

impl Job for Engine {
    fn run(&mut self) -> Option<Delta> {
        self.hca.lock().expire_timers(now());
        while self.train().is_some() {}
        (0..BATCH).try_for_each(|_| self.transmit());
        (0..BATCH).try_for_each(|_| self.report());
        // If there is more to do, this queues another run.
        let deadline = self.hca.change(|adapter| adapter.deadline())?;
        Some(Delta::from_nanos(deadline.saturating_sub(now()) as i64))
    }
}
