// SPDX-License-Identifier: GPL-2.0
/* Shims for the macros and inline functions of <rdma/ib_verbs.h>. */
#include "bindings.h"

bool rust_rdma_rdma_is_port_valid(const struct ib_device *device, u32 port)
{
	return rdma_is_port_valid(device, port);
}

bool rust_rdma_rdma_protocol_ib(const struct ib_device *device, u32 port)
{
	return rdma_protocol_ib(device, port);
}

bool rust_rdma_rdma_protocol_roce_udp_encap(const struct ib_device *device, u32 port)
{
	return rdma_protocol_roce_udp_encap(device, port);
}

bool rust_rdma_rdma_protocol_iwarp(const struct ib_device *device, u32 port)
{
	return rdma_protocol_iwarp(device, port);
}

bool rust_rdma_rdma_is_grh_required(const struct ib_device *device, u32 port)
{
	return rdma_is_grh_required(device, port);
}

/* The C compiler puts this bit-field, and srq after it, in the next word. bindgen's accessors miss that. */
u8 rust_rdma_req_rnr_retry_count(const struct ib_cm_req_event_param *request)
{
	return request->rnr_retry_count;
}

/* ib_dealloc_pd() would hide a failure behind a warning. */
int rust_rdma_ib_dealloc_pd(struct ib_pd *pd)
{
	return ib_dealloc_pd_user(pd, NULL);
}

/* Waits for the poller of a CQ from ib_alloc_cq(), and disables it until rust_rdma_cq_resume(). */
void rust_rdma_cq_pause(struct ib_cq *cq)
{
	if (cq->poll_ctx == IB_POLL_SOFTIRQ)
		irq_poll_disable(&cq->iop);
	else
		disable_work_sync(&cq->work);
}

void rust_rdma_cq_resume(struct ib_cq *cq)
{
	if (cq->poll_ctx == IB_POLL_SOFTIRQ)
		irq_poll_enable(&cq->iop);
	else
		/* Pausing may have cancelled the run that would have armed the CQ again. */
		enable_and_queue_work(cq->comp_wq, &cq->work);
}

static int poll_nothing(struct irq_poll *poller, int budget)
{
	irq_poll_complete(poller);
	return 0;
}

/* Keeps the CQ from ever being polled again. Unlike a paused CQ, it can still go to ib_free_cq(). */
void rust_rdma_cq_stop(struct ib_cq *cq)
{
	rust_rdma_cq_pause(cq);
	if (cq->poll_ctx == IB_POLL_SOFTIRQ) {
		/* ib_poll_handler() still arms the CQ after it has let go of the poller. */
		synchronize_rcu_expedited();
		cq->iop.poll = poll_nothing;
		irq_poll_enable(&cq->iop);
	}
}

int rust_rdma_ib_destroy_qp(struct ib_qp *qp)
{
	return ib_destroy_qp(qp);
}

int rust_rdma_ib_post_send(struct ib_qp *qp, const struct ib_send_wr *wr, const struct ib_send_wr **bad)
{
	return ib_post_send(qp, wr, bad);
}

int rust_rdma_ib_post_recv(struct ib_qp *qp, const struct ib_recv_wr *wr, const struct ib_recv_wr **bad)
{
	return ib_post_recv(qp, wr, bad);
}

u64 rust_rdma_ib_dma_map_single(struct ib_device *device, void *memory, size_t size,
				enum dma_data_direction direction)
{
	return ib_dma_map_single(device, memory, size, direction);
}

int rust_rdma_ib_dma_map_sg(struct ib_device *device, struct scatterlist *sg, int count,
			    enum dma_data_direction direction)
{
	return ib_dma_map_sg(device, sg, count, direction);
}

void rust_rdma_ib_dma_unmap_sg(struct ib_device *device, struct scatterlist *sg, int count,
			       enum dma_data_direction direction)
{
	ib_dma_unmap_sg(device, sg, count, direction);
}

size_t rust_rdma_ib_dma_max_mapping_size(struct ib_device *device)
{
	return ib_uses_virt_dma(device) ? SIZE_MAX : dma_max_mapping_size(device->dma_device);
}

int rust_rdma_ib_dma_mapping_error(struct ib_device *device, u64 address)
{
	return ib_dma_mapping_error(device, address);
}

bool rust_rdma_ib_dma_need_sync(struct ib_device *device, u64 address)
{
	/* CONFIG_DMA_API_DEBUG checks the syncs that other machines need. */
	return !ib_uses_virt_dma(device) &&
	       (IS_ENABLED(CONFIG_DMA_API_DEBUG) || dma_need_sync(device->dma_device, address));
}

/* ib_dma_unmap_single() with DMA_ATTR_SKIP_CPU_SYNC, for which the core has no call. */
void rust_rdma_ib_dma_unmap_unsynced(struct ib_device *device, u64 address, size_t size,
				     enum dma_data_direction direction)
{
	if (!ib_uses_virt_dma(device))
		dma_unmap_single_attrs(device->dma_device, address, size, direction, DMA_ATTR_SKIP_CPU_SYNC);
}

void rust_rdma_ib_dma_sync_single_for_cpu(struct ib_device *device, u64 address, size_t size,
					  enum dma_data_direction direction)
{
	ib_dma_sync_single_for_cpu(device, address, size, direction);
}

void rust_rdma_ib_dma_sync_single_for_device(struct ib_device *device, u64 address, size_t size,
					     enum dma_data_direction direction)
{
	ib_dma_sync_single_for_device(device, address, size, direction);
}

/* When this succeeds, no peer is writing to the memory any more. */
int rust_rdma_ib_dereg_mr(struct ib_mr *mr)
{
	bool is_siw = mr->device->ops.driver_id == RDMA_DRIVER_SIW;
	int err = ib_dereg_mr(mr);

	/* siw does not wait for a packet that it is placing. It does that under the socket's rwlock. */
	if (is_siw)
		synchronize_rcu_expedited();
	return err;
}

void rust_rdma_ib_update_fast_reg_key(struct ib_mr *mr, u8 key)
{
	ib_update_fast_reg_key(mr, key);
}

/* Whether a port's QP1 is in the error state. Its ID in the resource tracker is port << 24 | QPN. */
bool rust_rdma_qp1_has_failed(struct ib_device *device, u32 port)
{
	struct rdma_restrack_entry *entry = rdma_restrack_get_byid(device, RDMA_RESTRACK_QP, port << 24 | 1);
	struct ib_qp_init_attr init = {};
	struct ib_qp_attr attr = {};
	int err;

	if (IS_ERR(entry))
		return false;
	err = ib_query_qp(container_of(entry, struct ib_qp, res), &attr, IB_QP_STATE, &init);
	rdma_restrack_put(entry);
	return !err && attr.qp_state == IB_QPS_ERR;
}

/*
 * Keeps ib_destroy_cm_id() from sending its REJ, DREQ or DREP. The CM has no call for that, so this
 * sets the state to IB_CM_SIDR_REQ_SENT. In that state, destroying only cancels the outstanding message
 * and frees the ID as usual. The CM's lock is private, hence the cmpxchg(): if an incoming message
 * changes the state at the same moment, the CM's state wins and it sends as usual.
 */
void rust_rdma_cm_id_silence(struct ib_cm_id *id)
{
	enum ib_cm_state state = READ_ONCE(id->state);

	if (state != IB_CM_IDLE && state != IB_CM_LISTEN && state != IB_CM_TIMEWAIT)
		cmpxchg(&id->state, state, IB_CM_SIDR_REQ_SENT);
}
