// SPDX-License-Identifier: GPL-2.0

//! What is particular to each driver, and that no device attribute reports.
//!
//! Paths are under `drivers/infiniband/`. `Documentation/user/hardware.rst` has the same table for users.

use rdma_sys as sys;

/// One row of the table.
pub(crate) struct Driver {
    id: sys::rdma_driver_id,
    pub(crate) name: &'static str,
    /// Whether a kernel module can create an RC queue pair.
    pub(crate) has_rc: bool,
    /// How many bytes of inline data to ask for. No in-tree ULP sends inline, so this is 0 unless the
    /// driver's code for it has been read and found correct.
    pub(crate) inline_size: u32,
    /// The adapter keeps the limit on outstanding READs as a power of two, and rounds up.
    rounds_reads_up: bool,
    /// Whether it takes `IB_WR_LOCAL_INV`.
    pub(crate) has_local_invalidate: bool,
    /// A peer may still reach memory after its key was invalidated. Only our own invalidation, followed by
    /// a deregistration, ends that for sure.
    pub(crate) invalidates_lazily: bool,
    /// An unsignalled request's memory can still be read after a later request has completed.
    pub(crate) borrows_unsignalled: bool,
    /// A READ that fails half way can complete successfully. Only the next request shows the failure.
    pub(crate) abandons_reads: bool,
    /// Whether it takes a READ without an SGE.
    pub(crate) has_empty_read: bool,
    /// Whether a QP that never left INIT flushes its receives in the error state.
    pub(crate) flushes_in_init: bool,
    /// A QP that enters the error state under traffic can deadlock the machine.
    pub(crate) error_state_deadlocks: bool,
    /// When the network stack refuses a packet, the driver flushes the QP that sent it. If that is
    /// QP1, it stays dead.
    pub(crate) egress_errors_are_fatal: bool,
    /// Data that arrives during an accept stays unread until more follows. `cma/nudge.rs` has the cure.
    pub(crate) overlooks_early_data: bool,
}

/// Assumes nothing beyond what Linux's own ULPs rely on.
const OTHER: Driver = Driver {
    id: sys::RDMA_DRIVER_UNKNOWN,
    name: "other",
    has_rc: true,
    inline_size: 0,
    rounds_reads_up: true,
    has_local_invalidate: true,
    invalidates_lazily: false,
    borrows_unsignalled: false,
    abandons_reads: false,
    has_empty_read: true,
    flushes_in_init: true,
    error_state_deadlocks: false,
    egress_errors_are_fatal: false,
    overlooks_early_data: false,
};

/// Builds the table. A row names only what differs from [`OTHER`].
macro_rules! drivers {
    ($($name:ident = $id:ident { $($field:ident: $value:expr),* $(,)? })*) => {
        &[$(Driver { id: sys::$id, name: stringify!($name), $($field: $value,)* ..OTHER }),*]
    };
}

static DRIVERS: &[Driver] = drivers! {
    // bnxt_re_copy_inline_data() refuses more than 96 bytes, whatever the QP was granted. It copies a
    // shorter message to a field that nothing reads, so the SEND leaves empty, and succeeds.
    bnxt_re = RDMA_DRIVER_BNXT_RE { rounds_reads_up: false }
    // erdma_push_one_sqe() wants exactly one SGE in a READ. ERDMA_MAX_INLINE is 96.
    erdma = RDMA_DRIVER_ERDMA { inline_size: 96, rounds_reads_up: false, has_empty_read: false }
    // hfi1_rc_rcv() checks the key only for a WRITE's first packet.
    hfi1 = RDMA_DRIVER_HFI1 { rounds_reads_up: false, invalidates_lazily: true }
    // fill_ext_sge_inl_data() rounds inline data down to slots of 16 bytes, and the next request
    // overwrites the rest. set_rc_opcode() has no case for a local invalidation.
    hns = RDMA_DRIVER_HNS { has_local_invalidate: false }
    ionic = RDMA_DRIVER_IONIC { inline_size: 128, rounds_reads_up: false }
    // IRDMA_MAX_INLINE_DATA_SIZE is 101.
    irdma = RDMA_DRIVER_IRDMA { inline_size: 96, rounds_reads_up: false }
    // mana_ib_create_rc_qp() serves only user space.
    mana = RDMA_DRIVER_MANA { has_rc: false }
    mlx4 = RDMA_DRIVER_MLX4 {}
    mlx5 = RDMA_DRIVER_MLX5 { inline_size: 128 }
    mthca = RDMA_DRIVER_MTHCA {}
    ocrdma = RDMA_DRIVER_OCRDMA {}
    // qed_roce_modify_qp() creates the responder only at RTR.
    qedr = RDMA_DRIVER_QEDR { inline_size: 128, rounds_reads_up: false, flushes_in_init: false }
    // rxe_invalidate_mr() does not wait for a copy, and a retransmission executes a registration again.
    // After a late ACK among a READ's responses, check_ack() fails the QP without setting a status.
    rxe = RDMA_DRIVER_RXE {
        inline_size: 128, invalidates_lazily: true, abandons_reads: true,
        error_state_deadlocks: true, egress_errors_are_fatal: true
    }
    // siw_invalidate_stag() ignores the key's low byte. siw_qp_prepare_tx() lends an unsignalled
    // request's pages to TCP, which keeps them until they are acknowledged.
    siw = RDMA_DRIVER_SIW {
        rounds_reads_up: false, invalidates_lazily: true, borrows_unsignalled: true,
        overlooks_early_data: true
    }
    vmw_pvrdma = RDMA_DRIVER_VMW_PVRDMA {}
};

impl Driver {
    pub(super) fn find(id: sys::rdma_driver_id) -> &'static Self {
        DRIVERS.iter().find(|it| it.id == id).unwrap_or(&OTHER)
    }

    /// Where READs can be abandoned, each is followed by a READ of one of its bytes, whose completion stands
    /// for both. An empty one would not do: after it, rxe's read_reply() cannot repeat the first.
    pub(crate) fn requests_per_read(&self) -> usize {
        1 + usize::from(self.abandons_reads)
    }

    /// How many empty WRITEs can follow a connect, the last after about a minute. Each has its own entry
    /// in the send queue, outside [`crate::Limits::queue_depth`].
    pub(crate) fn nudges(&self) -> usize {
        7 * usize::from(self.overlooks_early_data)
    }

    /// The most outstanding READs to ask for, so that the adapter never sends more than `allowed`.
    pub(crate) fn fit_reads(&self, allowed: u8) -> u8 {
        match allowed.checked_ilog2() {
            Some(log) if self.rounds_reads_up => 1 << log,
            _ => allowed,
        }
    }
}
