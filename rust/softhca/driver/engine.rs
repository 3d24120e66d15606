// SPDX-License-Identifier: GPL-2.0

//! The adapter's lock, and the worker that transmits packets and makes upcalls.
//!
//! Verbs only queue work for the worker, because consumers call them under their own locks and
//! with interrupts disabled. Received packets are handled at once, in the netdev's softirq.

use super::bus::{Adapter, KernelBus};
use super::codes::errno;
use super::netdev::{crc32, Netdev};
use super::settings::Settings;
use super::stand_in::StandIns;
use super::upcall::{self, DeviceHandle};
use core::ops::Range;
use kernel::{
    new_mutex,
    prelude::*,
    sync::atomic::{Atomic, Relaxed},
    sync::{Arc, Mutex},
    time::{ClockSource, Delta, Monotonic},
};
use rdma_support::{
    compat::{current_tgid, new_spinlock_irq, SpinLockIrq, SpinLockIrqGuard},
    ratelimit::RateLimit,
    worker::{Job, Waker},
};
use softhca_model::limits::{Limits, MAX_PORTS};
use softhca_model::{adapter::Delivery, error, memory::Pd, owner::Owner};
use softhca_model::{management::Node, port::PortId, profile::Profile, resources::Nanos};
use softhca_wire::{Packet, PacketBuffer, MAX_PACKET};

/// The most packets, and the most upcalls, that one run of the worker handles.
const BATCH: usize = 32;

pub(super) fn now() -> Nanos {
    Monotonic::ktime_get() as Nanos
}

/// The state of one adapter that the verbs, the cables and the worker share.
///
/// # Invariants
///
/// - Every `ib_qp`, `ib_srq` and `ib_cq` whose handle is in `adapter` is alive.
/// - `upcall_lock` is held from fetching an upcall until its handlers return, and also while a
///   handle is removed. So an object is never freed during its upcall.
/// - `upcall_lock` contains the device only while the device is registered.
#[pin_data]
pub(super) struct Hca {
    #[pin]
    adapter: SpinLockIrq<KBox<Adapter>>,
    #[pin]
    pub(super) upcall_lock: Mutex<Option<DeviceHandle>>,
    pub(super) limits: Limits,
    pub(super) profile: &'static Profile,
    pub(super) stand_ins: StandIns,
    last_pd: Atomic<u64>,
    #[pin]
    refusals: RateLimit,
    waker: Waker,
}

impl Hca {
    #[inline(never)]
    pub(super) fn new(
        node: Node,
        ports: Range<usize>,
        bus: KernelBus,
        settings: &Settings,
        waker: Waker,
    ) -> Result<Arc<Self>> {
        // Each move of an adapter would add its size to the stack frame.
        let slot = KBox::new_uninit(GFP_KERNEL)?;
        let adapter = Adapter::new(node, ports, settings.quirks, bus)
            .map(|new| KBox::write(slot, new))
            .map_err(errno)?;
        let stand_ins = StandIns::new()?;
        let hca = pin_init!(Self {
            adapter <- new_spinlock_irq!(adapter),
            upcall_lock <- new_mutex!(None),
            limits: settings.limits,
            profile: settings.profile,
            stand_ins,
            last_pd: Atomic::new(0),
            refusals <- RateLimit::new(c"ib_softhca", 10),
            waker,
        });
        Arc::pin_init(hca, GFP_KERNEL)
    }

    /// An ID that no other PD has had, so a region that outlives its PD serves no later one.
    pub(super) fn new_pd(&self) -> Pd {
        Pd(self.last_pd.fetch_add(1, Relaxed) + 1)
    }

    /// Logs why a verb has failed, and returns the errno. Call it without the adapter's lock.
    pub(super) fn refuse(&self, owner: Owner, verb: &str, error: error::Error) -> Error {
        let (reason, detail) = match error {
            error::Error::Invalid(reason) | error::Error::BadAddress(reason) => (reason, ""),
            error::Error::Exhausted(limit) => ("over the limit of ", limit),
            error::Error::Unsupported => ("the adapter lacks what was asked for", ""),
            // A full queue is no mistake.
            error::Error::NoMemory => return errno(error),
        };
        match owner {
            Owner::Kernel => pr_debug!("{verb} refused: {reason}{detail}\n"),
            Owner::Program if self.refusals.allows() => {
                pr_info!(
                    "process {}: {verb} refused: {reason}{detail}\n",
                    current_tgid()
                );
            }
            Owner::Program => {}
        }
        errno(error)
    }

    /// Runs the body of a verb, and returns its status for `ib_core`.
    pub(super) fn verb(
        &self,
        owner: Owner,
        name: &str,
        body: impl FnOnce() -> error::Result,
    ) -> c_int {
        body().map_or_else(|error| self.refuse(owner, name, error).to_errno(), |()| 0)
    }

    /// Locks the adapter. Use [`Self::update`] for a change that may give the worker something to
    /// do.
    pub(super) fn lock(&self) -> SpinLockIrqGuard<'_, KBox<Adapter>> {
        self.adapter.lock()
    }

    /// Calls `change` under the lock, and then wakes the worker if there is work.
    pub(super) fn update<T>(&self, change: impl FnOnce(&mut Adapter) -> T) -> T {
        let mut adapter = self.lock();
        let result = change(&mut adapter);
        let has_work = adapter.has_work();
        drop(adapter);
        if has_work {
            self.waker.wake();
        }
        result
    }

    /// Waits for any running upcall, and then calls `remove` to take a handle out of the adapter.
    /// Its result is dropped outside the spin lock, because freeing may sleep.
    pub(super) fn remove_handle<T>(&self, remove: impl FnOnce(&mut Adapter) -> T) {
        let _upcalls = self.upcall_lock.lock();
        drop(self.update(remove));
    }
}

/// The worker's job. Each of its steps returns `None` if there was nothing to do.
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

    fn send_training(&self) -> Option<PortId> {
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

    fn make_upcall(&self) -> Option<()> {
        let device = self.hca.upcall_lock.lock();
        let next = self.hca.lock().next_upcall()?;
        // SAFETY: By the invariants of `Hca`, the objects are alive while `upcall_lock` is held.
        unsafe { upcall::deliver(device.as_ref(), next) };
        Some(())
    }
}

impl Job for Engine {
    fn run(&mut self) -> Option<Delta> {
        self.hca.lock().expire_timers(now());
        while self.send_training().is_some() {}
        (0..BATCH).try_for_each(|_| self.transmit());
        (0..BATCH).try_for_each(|_| self.make_upcall());
        // If work is left, `update` queues another run.
        let deadline = self.hca.update(|adapter| adapter.deadline())?;
        Some(Delta::from_nanos(deadline.saturating_sub(now()) as i64))
    }
}
