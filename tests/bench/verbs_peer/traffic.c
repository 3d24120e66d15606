// SPDX-License-Identifier: GPL-2.0
/*
 * The data path: one SEND or RDMA WRITE a message.
 *
 * A server also sends grants, which say how many receives it has posted so far. The first starts
 * the client, and except in a ping the last says that all was verified.
 *
 * WRITEs all go to one region, whose name takes the place of the first grant. Only the last has
 * immediate data, and only that one is verified.
 */

#include "peer.h"

#include "../pattern.h"

#define MAX_INLINE	256
#define ALL_VERIFIED	U32_MAX

struct region_name {
	__be64 address;
	__be32 key, length;
};

/* The first outcome counts: flushes follow every end. */
void end_finish(struct end *end, int error)
{
	if (cmpxchg(&end->error, -EINPROGRESS, error) != -EINPROGRESS)
		return;
	end->elapsed_ns = ktime_get_ns() - end->start_ns;
	complete(&end->done);
}

static bool has_room(const struct end *end)
{
	return end->sends_posted - end->sends_retired < SEND_SLOTS;
}

static struct ib_send_wr *next_send(struct end *end)
{
	struct ib_send_wr *wr = &end->send_wr[end->sends_posted++ % SEND_SLOTS].wr;

	wr->next = NULL;
	wr->send_flags = end->sends_posted % BATCH ? 0 : IB_SEND_SIGNALED;
	return wr;
}

static struct ib_send_wr *next_message(struct end *end, u32 number)
{
	struct slot *slot = &end->send[end->sends_posted % SEND_SLOTS];
	struct ib_send_wr *wr = next_send(end);
	u32 size = end->work.size;

	ib_dma_sync_single_for_cpu(end->pd->device, slot->dma, size, DMA_TO_DEVICE);
	generate(slot->data, size, number);
	ib_dma_sync_single_for_device(end->pd->device, slot->dma, size, DMA_TO_DEVICE);
	slot->sge.length = size;
	wr->num_sge = size > 0;
	wr->send_flags |= end->send_flags;
	return wr;
}

static void post(struct end *end, struct ib_send_wr *chain)
{
	int error = ib_post_send(end->qp, chain, NULL);

	if (unlikely(error))
		end_finish(end, error);
}

static void tell(struct end *end, const void *data, u32 size)
{
	struct slot *slot = &end->send[end->sends_posted % SEND_SLOTS];
	struct ib_send_wr *wr = next_send(end);

	ib_dma_sync_single_for_cpu(end->pd->device, slot->dma, size, DMA_TO_DEVICE);
	memcpy(slot->data, data, size);
	ib_dma_sync_single_for_device(end->pd->device, slot->dma, size, DMA_TO_DEVICE);
	slot->sge.length = size;
	wr->num_sge = 1;
	wr->send_flags |= end->send_flags;
	post(end, wr);
}

static void grant(struct end *end, u32 credit)
{
	end->credit = credit;
	tell(end, &(__le32){ cpu_to_le32(credit) }, sizeof(__le32));
}

static void expose_region(struct end *end)
{
	struct ib_mr *mr = end->mr;
	struct region_name name = { cpu_to_be64(mr->iova), cpu_to_be32(mr->rkey), cpu_to_be32(mr->length) };
	struct ib_reg_wr registration = {
		.wr = { .opcode = IB_WR_REG_MR, .wr_cqe = &end->send_cqe },
		.mr = mr,
		.key = mr->rkey,
		.access = IB_ACCESS_LOCAL_WRITE | IB_ACCESS_REMOTE_WRITE,
	};

	post(end, &registration.wr);
	tell(end, &name, sizeof(name));
}

static void client_send(struct end *end)
{
	u32 limit = min(end->work.count, end->work.mode == MODE_PING ? end->verified + 1 : end->credit);
	struct ib_send_wr *chain = NULL, **tail = &chain;

	while (end->sends_posted < limit && has_room(end)) {
		*tail = next_message(end, end->sends_posted);
		tail = &(*tail)->next;
	}
	if (!chain)
		return;
	if (end->work.mode == MODE_WRITE && end->sends_posted == end->work.count)
		container_of(tail, struct ib_send_wr, next)->opcode = IB_WR_RDMA_WRITE_WITH_IMM;
	post(end, chain);
}

static void server_send(struct end *end)
{
	u32 credit;

	if (!has_room(end))
		return;
	if (end->work.mode != MODE_PING) {
		credit = end->verified == end->work.count ? ALL_VERIFIED : end->recvs_posted;
		if (credit != end->credit)
			grant(end, credit);
	} else if (end->sends_posted == end->verified) {
		/* The first send was the grant. */
		post(end, next_message(end, end->verified - 1));
	}
}

static void send_what_is_due(struct end *end)
{
	if (end->client)
		client_send(end);
	else
		server_send(end);
}

void end_start(struct end *end)
{
	if (end->work.mode == MODE_WRITE)
		expose_region(end);
	else
		grant(end, end->recvs_posted);
}

int end_post_receives(struct end *end)
{
	while (end->recvs_posted - end->recvs_completed <= RECV_SLOTS - BATCH) {
		/* end_open() chained each batch. */
		int error = ib_post_recv(end->qp, &end->recv_wr[end->recvs_posted % RECV_SLOTS], NULL);

		if (error)
			return error;
		end->recvs_posted += BATCH;
	}
	return 0;
}

static bool succeeded(struct end *end, const struct ib_wc *wc)
{
	if (unlikely(READ_ONCE(end->error) != -EINPROGRESS))
		return false;
	if (likely(wc->status == IB_WC_SUCCESS))
		return true;
	if (wc->status != IB_WC_WR_FLUSH_ERR)
		pr_err("a work request failed: %s\n", ib_wc_status_msg(wc->status));
	end_finish(end, -EIO);
	return false;
}

static void send_done(struct ib_cq *cq, struct ib_wc *wc)
{
	struct end *end = cq->cq_context;

	if (!succeeded(end, wc))
		return;
	end->sends_retired += BATCH;
	send_what_is_due(end);
}

static bool take_message(struct end *end, struct slot *slot, u32 size)
{
	bool right;

	ib_dma_sync_single_for_cpu(end->pd->device, slot->dma, slot->sge.length, DMA_FROM_DEVICE);
	right = size == end->work.size && verify(slot->data, size, end->verified);
	ib_dma_sync_single_for_device(end->pd->device, slot->dma, slot->sge.length, DMA_FROM_DEVICE);
	end->verified += right;
	return right;
}

static void take_grant(struct end *end, struct slot *slot)
{
	const struct region_name *name = slot->data;

	if (!end->credit)
		end->start_ns = ktime_get_ns();
	ib_dma_sync_single_for_cpu(end->pd->device, slot->dma, sizeof(*name), DMA_FROM_DEVICE);
	if (end->work.mode == MODE_WRITE && !end->credit) {
		for (int i = 0; i < SEND_SLOTS; i++) {
			end->send_wr[i].wr.opcode = IB_WR_RDMA_WRITE;
			end->send_wr[i].remote_addr = be64_to_cpu(name->address);
			end->send_wr[i].rkey = be32_to_cpu(name->key);
		}
		end->credit = end->work.count;
	} else {
		end->credit = le32_to_cpup(slot->data);
	}
	ib_dma_sync_single_for_device(end->pd->device, slot->dma, sizeof(*name), DMA_FROM_DEVICE);
}

static void recv_done(struct ib_cq *cq, struct ib_wc *wc)
{
	struct end *end = cq->cq_context;
	struct slot *slot = &end->recv[end->recvs_completed++ % RECV_SLOTS];
	int error;

	if (!succeeded(end, wc))
		return;
	if (unlikely(wc->opcode == IB_WC_RECV_RDMA_WITH_IMM)) {
		end->verified = end->work.count - 1;
		slot = &end->region;
	}
	if (end->client && (end->work.mode != MODE_PING || !end->credit)) {
		take_grant(end, slot);
	} else if (unlikely(!take_message(end, slot, wc->byte_len))) {
		pr_err("message %u is wrong\n", end->verified);
		end_finish(end, -EBADMSG);
		return;
	}

	error = end_post_receives(end);
	if (error || (end->client && (end->credit == ALL_VERIFIED || end->verified == end->work.count)))
		end_finish(end, error);
	else
		send_what_is_due(end);
}

static u32 slot_size(const struct end *end)
{
	return max_t(u32, end->work.size, sizeof(struct region_name));
}

static int map_slot(struct end *end, struct slot *slot, enum dma_data_direction direction)
{
	u32 size = slot_size(end);
	void *data = kmalloc(size, GFP_KERNEL);

	if (!data)
		return -ENOMEM;
	slot->dma = ib_dma_map_single(end->pd->device, data, size, direction);
	if (ib_dma_mapping_error(end->pd->device, slot->dma)) {
		kfree(data);
		return -ENOMEM;
	}
	slot->data = data;
	slot->sge = (struct ib_sge){ slot->dma, size, end->pd->local_dma_lkey };
	return 0;
}

static void unmap_slots(struct end *end, struct slot *slots, int count,
			enum dma_data_direction direction)
{
	for (int i = 0; i < count && slots[i].data; i++) {
		ib_dma_unmap_single(end->pd->device, slots[i].dma, slot_size(end), direction);
		kfree(slots[i].data);
	}
}

static int make_rings(struct end *end)
{
	for (int i = 0; i < SEND_SLOTS; i++) {
		struct slot *slot = &end->send[i];

		if (map_slot(end, slot, DMA_TO_DEVICE))
			return -ENOMEM;
		if (end->send_flags & IB_SEND_INLINE)
			slot->sge.addr = (uintptr_t)slot->data;
		end->send_wr[i].wr = (struct ib_send_wr){
			.wr_cqe = &end->send_cqe,
			.sg_list = &slot->sge,
			.opcode = IB_WR_SEND,
		};
	}
	for (int i = 0; i < RECV_SLOTS; i++) {
		if (map_slot(end, &end->recv[i], DMA_FROM_DEVICE))
			return -ENOMEM;
		end->recv_wr[i] = (struct ib_recv_wr){
			.next = (i + 1) % BATCH ? &end->recv_wr[i + 1] : NULL,
			.wr_cqe = &end->recv_cqe,
			.sg_list = &end->recv[i].sge,
			.num_sge = 1,
		};
	}
	return 0;
}

static int make_region(struct end *end)
{
	struct scatterlist list;

	if (map_slot(end, &end->region, DMA_FROM_DEVICE))
		return -ENOMEM;
	end->mr = ib_alloc_mr(end->pd, IB_MR_TYPE_MEM_REG, PFN_UP(end->work.size) + 1);
	if (IS_ERR(end->mr))
		return PTR_ERR(end->mr);
	sg_init_table(&list, 1);
	sg_dma_address(&list) = end->region.dma;
	sg_dma_len(&list) = end->work.size;
	return ib_map_mr_sg(end->mr, &list, 1, NULL, PAGE_SIZE) == 1 ? 0 : -EINVAL;
}

/* Whether or not it succeeds, end_close() undoes it. */
int end_open(struct end *end, struct ib_device *device)
{
	bool use_inline = end->work.size <= MAX_INLINE;
	struct ib_qp_init_attr attr = {
		.qp_type = IB_QPT_RC,
		.sq_sig_type = IB_SIGNAL_REQ_WR,
		/* Draining takes one more of each, and a registration one send. */
		.cap.max_send_wr = SEND_SLOTS + 2,
		.cap.max_recv_wr = RECV_SLOTS + 1,
		.cap.max_send_sge = 1,
		.cap.max_recv_sge = 1,
		.cap.max_inline_data = use_inline ? slot_size(end) : 0,
	};

	end->send_flags = use_inline ? IB_SEND_INLINE : 0;
	end->send_cqe.done = send_done;
	end->recv_cqe.done = recv_done;

	end->pd = ib_alloc_pd(device, 0);
	if (IS_ERR(end->pd))
		return PTR_ERR(end->pd);
	end->cq = ib_alloc_cq(device, end, SEND_SLOTS + RECV_SLOTS + 3, 0, end->work.poll);
	if (IS_ERR(end->cq))
		return PTR_ERR(end->cq);
	attr.send_cq = end->cq;
	attr.recv_cq = end->cq;
	end->qp = ib_create_qp(end->pd, &attr);
	if (IS_ERR(end->qp))
		return PTR_ERR(end->qp);
	return make_rings(end) ?: end->work.mode == MODE_WRITE && !end->client ? make_region(end) : 0;
}

void end_close(struct end *end)
{
	end_finish(end, -ECANCELED);
	if (!IS_ERR_OR_NULL(end->cm_id))
		ib_destroy_cm_id(end->cm_id);
	/* A QP that is still in RESET cannot be drained. */
	if (end->recvs_posted)
		ib_drain_qp(end->qp);
	if (!IS_ERR_OR_NULL(end->qp))
		ib_destroy_qp(end->qp);
	if (!IS_ERR_OR_NULL(end->cq))
		ib_free_cq(end->cq);
	if (!IS_ERR_OR_NULL(end->mr))
		ib_dereg_mr(end->mr);
	if (!IS_ERR_OR_NULL(end->pd)) {
		unmap_slots(end, &end->region, 1, DMA_FROM_DEVICE);
		unmap_slots(end, end->send, SEND_SLOTS, DMA_TO_DEVICE);
		unmap_slots(end, end->recv, RECV_SLOTS, DMA_FROM_DEVICE);
		ib_dealloc_pd(end->pd);
	}
}
