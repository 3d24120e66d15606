// SPDX-License-Identifier: GPL-2.0
/*
 * The data path: one SEND a message.
 *
 * A server also sends grants: empty SENDs whose immediate data is how many receives it has posted
 * so far. The first starts the client, and in a stream the last says that all was verified.
 */

#include "peer.h"

#define PATTERN_SEED	0x9e3779b97f4a7c15ULL
#define PATTERN_STEP	0xd1b54a32d192ed03ULL
#define MAX_INLINE	256
#define ALL_VERIFIED	U32_MAX

/* Kept in a register: knowing it, gcc would load another 64-bit constant for each unrolled word. */
static u64 pattern_step(void)
{
	u64 step = PATTERN_STEP;

	OPTIMIZER_HIDE_VAR(step);
	return step;
}

static void generate(void *data, u32 size, u64 number)
{
	u64 word = (number + 1) * PATTERN_SEED, step = pattern_step();
	__le64 *next = data, *stop = next + size / 8, tail;

#pragma GCC unroll 8
	for (; next != stop; next++, word += step)
		*next = cpu_to_le64(word);
	tail = cpu_to_le64(word);
	if (size % 8)
		memcpy(next, &tail, size % 8);
}

static bool verify(const void *data, u32 size, u64 number)
{
	u64 word = (number + 1) * PATTERN_SEED, step = pattern_step();
	const __le64 *next = data, *stop = next + size / 8;
	__le64 tail;

#pragma GCC unroll 8
	for (; next != stop; next++, word += step)
		if (*next != cpu_to_le64(word))
			return false;
	tail = cpu_to_le64(word);
	return !(size % 8) || !memcmp(next, &tail, size % 8);
}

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
	struct ib_send_wr *wr = &end->send_wr[end->sends_posted++ % SEND_SLOTS];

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
	wr->opcode = IB_WR_SEND;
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

static void grant(struct end *end, u32 credit)
{
	struct ib_send_wr *wr = next_send(end);

	end->credit = credit;
	wr->opcode = IB_WR_SEND_WITH_IMM;
	wr->num_sge = 0;
	wr->ex.imm_data = cpu_to_be32(credit);
	post(end, wr);
}

static void client_send(struct end *end)
{
	u32 limit = min(end->work.count, end->work.stream ? end->credit : end->verified + 1);
	struct ib_send_wr *chain = NULL, **tail = &chain;

	while (end->sends_posted < limit && has_room(end)) {
		*tail = next_message(end, end->sends_posted);
		tail = &(*tail)->next;
	}
	if (chain)
		post(end, chain);
}

static void server_send(struct end *end)
{
	u32 credit;

	if (!has_room(end))
		return;
	if (end->work.stream) {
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

static void recv_done(struct ib_cq *cq, struct ib_wc *wc)
{
	struct end *end = cq->cq_context;
	struct slot *slot = &end->recv[end->recvs_completed++ % RECV_SLOTS];
	int error;

	if (!succeeded(end, wc))
		return;
	if (wc->wc_flags & IB_WC_WITH_IMM) {
		if (!end->credit)
			end->start_ns = ktime_get_ns();
		end->credit = be32_to_cpu(wc->ex.imm_data);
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

static int map_slot(struct end *end, struct slot *slot, enum dma_data_direction direction)
{
	u32 size = max(end->work.size, 1U);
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
		ib_dma_unmap_single(end->pd->device, slots[i].dma, slots[i].sge.length, direction);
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
		end->send_wr[i] = (struct ib_send_wr){
			.wr_cqe = &end->send_cqe,
			.sg_list = &slot->sge,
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

/* Whether or not it succeeds, end_close() undoes it. */
int end_open(struct end *end, struct ib_device *device)
{
	bool use_inline = end->work.size <= MAX_INLINE;
	struct ib_qp_init_attr attr = {
		.qp_type = IB_QPT_RC,
		.sq_sig_type = IB_SIGNAL_REQ_WR,
		/* Draining takes one more of each. */
		.cap.max_send_wr = SEND_SLOTS + 1,
		.cap.max_recv_wr = RECV_SLOTS + 1,
		.cap.max_send_sge = 1,
		.cap.max_recv_sge = 1,
		.cap.max_inline_data = use_inline ? end->work.size : 0,
	};

	end->send_flags = use_inline ? IB_SEND_INLINE : 0;
	end->send_cqe.done = send_done;
	end->recv_cqe.done = recv_done;

	end->pd = ib_alloc_pd(device, 0);
	if (IS_ERR(end->pd))
		return PTR_ERR(end->pd);
	end->cq = ib_alloc_cq(device, end, SEND_SLOTS + RECV_SLOTS + 2, 0, IB_POLL_SOFTIRQ);
	if (IS_ERR(end->cq))
		return PTR_ERR(end->cq);
	attr.send_cq = end->cq;
	attr.recv_cq = end->cq;
	end->qp = ib_create_qp(end->pd, &attr);
	if (IS_ERR(end->qp))
		return PTR_ERR(end->qp);
	return make_rings(end);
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
	if (!IS_ERR_OR_NULL(end->pd)) {
		unmap_slots(end, end->send, SEND_SLOTS, DMA_TO_DEVICE);
		unmap_slots(end, end->recv, RECV_SLOTS, DMA_FROM_DEVICE);
		ib_dealloc_pd(end->pd);
	}
}
