// SPDX-License-Identifier: GPL-2.0

//! Registering an adapter with `ib_core`.

use super::bus::KernelBus;
use super::cable::Cable;
use super::dma::{raw_device, DmaSpace};
use super::engine::{Engine, Hca};
use super::objects::{set_driver_data, Object};
use super::settings::{AdapterConfig, DmaMode, Settings};
use super::upcall::DeviceHandle;
use super::{codes, queries, regions, requests, srq, verbs};
use core::ops::Range;
use core::ptr::{self, NonNull};
use kernel::{error::to_result, faux, prelude::*, str::CString, sync::Arc};
use rdma_support::{
    compat::{this_module, Io, SysMem},
    new_worker,
    text::Text,
    worker::Worker,
};
use rdma_sys as c;
use softhca_model::{management::Node, owner::Owner, profile::Profile};

const DESCRIPTION: &[u8] = b"Software InfiniBand adapter";

/// In this version of the ABI of rdma-core's `ipathverbs`, the provider shares no memory with the
/// driver and passes it no data of its own. Every verb is one of `ib_uverbs`'s commands.
const PROVIDER_ABI: u32 = 1;

/// The commands that a device must ask for, since most providers do them without the kernel.
const DATA_PATH_COMMANDS: u64 = (1 << c::IB_USER_VERBS_CMD_POST_SEND)
    | (1 << c::IB_USER_VERBS_CMD_POST_RECV)
    | (1 << c::IB_USER_VERBS_CMD_POST_SRQ_RECV)
    | (1 << c::IB_USER_VERBS_CMD_POLL_CQ)
    | (1 << c::IB_USER_VERBS_CMD_REQ_NOTIFY_CQ);

// The driver keeps nothing for a context.
extern "C" fn alloc_ucontext(_: *mut c::ib_ucontext, _: *mut c::ib_udata) -> c_int {
    0
}

extern "C" fn release_ucontext(_: *mut c::ib_ucontext) {}

fn operations(profile: &Profile) -> Result<KBox<c::ib_device_ops>> {
    let ops = c::ib_device_ops {
        owner: this_module::<crate::LocalModule>().as_ptr(),
        driver_id: codes::driver_id(profile.driver),
        uverbs_abi_ver: PROVIDER_ABI,

        query_device: Some(queries::query_device),
        modify_device: Some(queries::modify_device),
        get_port_immutable: Some(queries::get_port_immutable),
        query_port: Some(queries::query_port),
        modify_port: Some(queries::modify_port),
        query_gid: Some(queries::query_gid),
        query_pkey: Some(queries::query_pkey),
        process_mad: Some(queries::process_mad),

        // With a real driver's ID, rdma-core would load that driver's provider. Without this
        // operation, `ib_uverbs` ignores the device.
        alloc_ucontext: profile.driver.is_none().then_some(alloc_ucontext),
        dealloc_ucontext: Some(release_ucontext),
        // This lets the device be removed under a program, and be moved to another namespace.
        disassociate_ucontext: Some(release_ucontext),

        alloc_pd: Some(verbs::alloc_pd),
        dealloc_pd: Some(verbs::dealloc_pd),
        create_ah: Some(verbs::create_ah),
        create_user_ah: Some(verbs::create_ah),
        query_ah: Some(verbs::query_ah),
        destroy_ah: Some(verbs::destroy_ah),
        create_cq: Some(verbs::create_cq),
        resize_user_cq: Some(verbs::resize_user_cq),
        pre_destroy_cq: Some(verbs::pre_destroy_cq),
        destroy_cq: Some(verbs::destroy_cq),
        create_qp: Some(verbs::create_qp),
        modify_qp: Some(verbs::modify_qp),
        query_qp: Some(verbs::query_qp),
        destroy_qp: Some(verbs::destroy_qp),
        attach_mcast: Some(verbs::attach_mcast),
        detach_mcast: Some(verbs::detach_mcast),

        create_srq: Some(srq::create_srq),
        modify_srq: Some(srq::modify_srq),
        query_srq: Some(srq::query_srq),
        destroy_srq: Some(srq::destroy_srq),

        get_dma_mr: Some(regions::get_dma_mr),
        alloc_mr: Some(regions::alloc_mr),
        map_mr_sg: Some(regions::map_mr_sg),
        reg_user_mr: Some(regions::reg_user_mr),
        dereg_mr: Some(regions::dereg_mr),

        post_send: Some(requests::post_send),
        post_recv: Some(requests::post_recv),
        post_srq_recv: Some(requests::post_srq_recv),
        poll_cq: Some(requests::poll_cq),
        req_notify_cq: Some(requests::req_notify_cq),

        size_ib_ucontext: size_of::<c::ib_ucontext>(),
        size_ib_pd: c::ib_pd::SIZE,
        size_ib_ah: c::ib_ah::SIZE,
        size_ib_cq: c::ib_cq::SIZE,
        size_ib_srq: c::ib_srq::SIZE,
        size_ib_qp: c::ib_qp::SIZE,
        ..Default::default()
    };
    Ok(KBox::new(ops, GFP_KERNEL)?)
}

/// # Invariants
///
/// The pointer is an allocated `ib_device`, which this value owns.
struct Allocation(NonNull<c::ib_device>);

// SAFETY: Any thread may free a device.
unsafe impl Send for Allocation {}
// SAFETY: `Allocation` has no method that takes `&self`.
unsafe impl Sync for Allocation {}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: This value owns the device. If it was registered, `Device` has unregistered it.
        unsafe { c::ib_dealloc_device(self.0.as_ptr()) };
    }
}

/// An adapter that is registered with `ib_core`. Dropping it is a hot unplug for its consumers.
///
/// # Invariants
///
/// `core` is registered, and points to `hca`.
pub(crate) struct Device {
    // Fields are dropped in this order, after unregistering. Until then consumers need the cables
    // and the worker, to disconnect from their peers and to drain their queues.
    cables: KVec<Cable>,
    _worker: Worker,
    core: Allocation,
    hca: Arc<Hca>,
    /// IPoIB assumes that an adapter has a parent. With `dma=strict` it is also the DMA device.
    _parent: faux::Registration,
}

impl Device {
    /// Registers a device with those ports of an adapter that have the indexes `ports`.
    #[inline(never)]
    pub(crate) fn new(
        config: &AdapterConfig,
        ports: Range<usize>,
        settings: &Settings,
    ) -> Result<Self> {
        let netdevs = &config.ports[ports.clone()];
        let guid = config.node_guid + ((ports.start as u64) << 8);
        let description = core::array::from_fn(|index| *DESCRIPTION.get(index).unwrap_or(&0));
        let parent_name = CString::try_from_fmt(fmt!("softhca-{guid:016x}"))?;
        let parent = faux::Registration::new(&parent_name, None)?;
        let (dma_space, dma_device) = match settings.dma {
            DmaMode::Virtual => (DmaSpace::VIRTUAL, ptr::null_mut()),
            // SAFETY: `parent` is new, so nothing uses it for DMA.
            DmaMode::Strict => (unsafe { DmaSpace::strict(&parent) }?, raw_device(&parent)),
        };
        let mut worker = new_worker!("softhca")?;
        let node = Node {
            guid,
            system_guid: config.node_guid,
            description,
        };
        let hca = Hca::new(node, ports, KernelBus(dma_space), settings, worker.waker())?;
        let (ports, port_count) = {
            let ports = &hca.lock().shared.ports;
            (ports.ids(), ports.count())
        };
        worker.start(Engine::new(hca.clone(), netdevs)?)?;

        let guid = if settings.quirks.zero_guid { 0 } else { guid };
        // SAFETY: The size is at least that of an `ib_device`, and `init_net` is never freed.
        let raw = unsafe { c::_ib_alloc_device(c::ib_device::SIZE, &raw mut c::init_net) };
        // INVARIANT: The device has just been allocated.
        let core = Allocation(NonNull::new(raw).ok_or(ENOMEM)?);
        // SAFETY: Nothing else uses the device until it is registered. `hca` and `parent` outlive
        // the registration, the operations are copied, and `dma_device` is null or set up for DMA.
        unsafe {
            set_driver_data(raw, Owner::Kernel, Arc::as_ptr(&hca));
            (*raw).__bindgen_anon_1.dev.as_mut().parent = raw_device(&parent);
            (*raw).node_type = c::RDMA_NODE_IB_CA as u8;
            (*raw).node_guid = guid.to_be();
            (*raw).node_desc = description;
            (*raw).phys_port_cnt = port_count.into();
            (*raw).num_comp_vectors = 1;
            (*raw).uverbs_cmd_mask |= DATA_PATH_COMMANDS;
            c::ib_set_device_ops(raw, &*operations(settings.profile)?);
            to_result(c::ib_register_device(
                raw,
                c"softhca%d".as_char_ptr(),
                dma_device,
            ))?;
        }
        // INVARIANT: The device has just been registered, with `hca` as its driver data.
        let mut this = Self {
            cables: KVec::new(),
            _worker: worker,
            core,
            hca,
            _parent: parent,
        };
        *this.hca.upcall_lock.lock() = Some(DeviceHandle(raw));

        // Until now the ports were down, so no event has been missed.
        for (port, netdev) in ports.zip(netdevs) {
            if let Some(netdev) = *netdev {
                let cable = Cable::plug(netdev, this.hca.clone(), port)?;
                this.cables.push(cable, GFP_KERNEL)?;
            }
        }
        let mut name = [0; c::IB_DEVICE_NAME_MAX as usize];
        // SAFETY: The device is allocated, so its name is valid memory. `SysMem` allows udev to
        // rename the device meanwhile.
        unsafe { SysMem::<[u8]>::new(&raw mut (*raw).name) }.copy_to_slice(&mut name);
        let name = Text::<64>::from_c_array(&name);
        let profile = settings.profile.name;
        pr_info!("{name}: node GUID {guid:#018x}, {port_count} port(s), profile {profile}\n");
        Ok(this)
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        *self.hca.upcall_lock.lock() = None;
        // SAFETY: The device is registered, by the type invariant.
        unsafe { c::ib_unregister_device(self.core.0.as_ptr()) };
    }
}
