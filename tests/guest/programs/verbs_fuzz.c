// SPDX-License-Identifier: GPL-2.0
/*
 * Usage: verbs_fuzz SEED
 *
 * Several threads send random commands to one context of the first device, until the program is killed. The commands
 * bypass libibverbs, so a thread can destroy what another is using. Most are valid, or they would not get far; the
 * rest have a damaged field. It prints a line for the first completion of each kind, and one when the device has gone.
 */
#include "verbs.h"
#include <pthread.h>
#include <rdma/ib_user_verbs.h>
#include <stdatomic.h>

#define THREADS 3
#define SLOTS 4
#define ARENA (1 << 16)
#define QKEY 7
#define CHAIN 3
#define LOAD_PATH (IBV_QP_ALT_PATH | IBV_QP_PATH_MIG_STATE)

enum kind { PD, CQ, SRQ, MR, AH, QP, KINDS };

/* Threads read a slot while others replace it, so some handles are stale or of another kind. */
static struct object {
	atomic_bool is_changing, exists, is_datagram;
	atomic_uint handle, number;
} objects[KINDS][SLOTS];

static struct ibv_context *context;
static struct ibv_comp_channel *channel;
static uint16_t lid;
static char *arena;
static __thread unsigned int seed;
static __thread union {
	uint32_t words[2 + 16 * sizeof(struct ib_uverbs_wc) / 4];
	struct ib_uverbs_poll_cq_resp polled;
} reply;

#define RESPONSE .response = (uintptr_t)&reply
#define PICK(...) ({ const uint64_t choices[] = { __VA_ARGS__ }; choices[below(COUNT(choices))]; })

static unsigned int below(unsigned int bound)
{
	return rand_r(&seed) % bound;
}

static struct object *any(enum kind kind)
{
	/* Most objects are in the same PD, so that most keys fit. */
	return &objects[kind][kind == PD && below(16) ? 0 : below(SLOTS)];
}

/* Sends a command, and sometimes damages it first, but not its first `kept` bytes. */
static int send_command(uint32_t command, const void *body, size_t len, size_t kept)
{
	uint32_t words[512];
	struct ib_uverbs_cmd_hdr header = { command, (sizeof(header) + len) / 4, sizeof(reply) / 4 };

	memcpy(words, &header, sizeof(header));
	memcpy(words + 2, body, len);
	while (kept < len && !below(12)) {
		uint32_t *word = &words[2 + kept / 4 + below((len - kept) / 4)];

		*word = PICK(0, *word + 1, *word - 1, *word ^ 1u << below(32), UINT32_MAX, 8192, rand_r(&seed));
	}
	if (write(context->cmd_fd, words, sizeof(header) + len) >= 0)
		return 0;
	if (errno == EIO) {
		puts("the device has gone");
		pause();
	}
	return errno;
}

#define SEND(command, kept, type, ...) \
	send_command(IB_USER_VERBS_CMD_##command, &(struct ib_uverbs_##type){ __VA_ARGS__ }, \
		     sizeof(struct ib_uverbs_##type), kept)

static int create_object(enum kind kind, bool is_datagram)
{
	uint32_t pd = any(PD)->handle;

	switch (kind) {
	case PD:
		return SEND(ALLOC_PD, 8, alloc_pd, RESPONSE);
	case CQ:
		return SEND(CREATE_CQ, 8, create_cq, RESPONSE, .cqe = below(8) ? 256 : 2, .comp_channel = channel->fd);
	case SRQ:
		return SEND(CREATE_SRQ, 8, create_srq, RESPONSE, .pd_handle = pd, .max_wr = 8, .max_sge = 2);
	case MR:
		/* With a damaged start, the program would overwrite its own variables. */
		return SEND(REG_MR, 16, reg_mr, RESPONSE, (uintptr_t)arena, ARENA, (uintptr_t)arena, pd, ALL_RIGHTS);
	case AH:
		return SEND(CREATE_AH, 8, create_ah, RESPONSE, .pd_handle = pd, .attr = { .dlid = lid, .port_num = 1 });
	default:
		return SEND(CREATE_QP, 8, create_qp, RESPONSE, .pd_handle = pd, .send_cq_handle = any(CQ)->handle,
			    .recv_cq_handle = any(CQ)->handle, .srq_handle = any(SRQ)->handle, .is_srq = !below(3),
			    .max_send_wr = 8, .max_recv_wr = 8, .max_send_sge = 2, .max_recv_sge = 2,
			    .max_inline_data = 256, .qp_type = is_datagram ? IBV_QPT_UD : IBV_QPT_RC);
	}
}

static int destroy_object(enum kind kind, uint32_t handle)
{
	switch (kind) {
	case PD:
		return SEND(DEALLOC_PD, 4, dealloc_pd, handle);
	case CQ:
		return SEND(DESTROY_CQ, 12, destroy_cq, RESPONSE, handle);
	case SRQ:
		return SEND(DESTROY_SRQ, 12, destroy_srq, RESPONSE, handle);
	case MR:
		return SEND(DEREG_MR, 4, dereg_mr, handle);
	case AH:
		return SEND(DESTROY_AH, 4, destroy_ah, handle);
	default:
		return SEND(DESTROY_QP, 12, destroy_qp, RESPONSE, handle);
	}
}

static void replace_object(void)
{
	enum kind kind = below(KINDS);
	struct object *object = any(kind);
	bool is_datagram = !below(4);

	if (atomic_exchange(&object->is_changing, true))
		return;
	if (object->exists && !below(4) && destroy_object(kind, object->handle) != EBUSY)
		object->exists = false;
	if (!object->exists && !create_object(kind, is_datagram)) {
		/* Each response starts with the handle. A key or a QP number comes next. */
		object->handle = reply.words[0];
		object->number = reply.words[1];
		object->is_datagram = is_datagram;
		object->exists = true;
	}
	object->is_changing = false;
}

static struct object *peer_of(struct object *qp)
{
	return &objects[QP][(qp - objects[QP]) ^ 1];
}

static void modify_qp(struct object *qp, enum ibv_qp_state state, uint32_t mask)
{
	struct ib_uverbs_qp_dest path = { .dlid = lid, .port_num = 1 }, alternate = path;

	alternate.is_global = below(2);
	SEND(MODIFY_QP, 0, modify_qp, path, alternate, qp->handle, mask, QKEY, .dest_qp_num = peer_of(qp)->number,
	     .qp_access_flags = ALL_RIGHTS, .qp_state = state, .path_mtu = IBV_MTU_1024, .path_mig_state = below(3),
	     .max_rd_atomic = 2, .max_dest_rd_atomic = 2, .min_rnr_timer = 1, .port_num = 1, .timeout = 8,
	     .retry_cnt = 1, .rnr_retry = below(8), .alt_port_num = 1, .alt_timeout = 8);
}

static void restart_qp(struct object *qp)
{
	bool is_datagram = qp->is_datagram;

	modify_qp(qp, IBV_QPS_RESET, IBV_QP_STATE);
	modify_qp(qp, IBV_QPS_INIT, is_datagram ? (RC_TO_INIT & ~IBV_QP_ACCESS_FLAGS) | IBV_QP_QKEY : RC_TO_INIT);
	modify_qp(qp, IBV_QPS_RTR, is_datagram ? IBV_QP_STATE : RC_TO_RTR);
	modify_qp(qp, IBV_QPS_RTS, is_datagram ? IBV_QP_STATE | IBV_QP_SQ_PSN : RC_TO_RTS);
}

static struct ib_uverbs_sge any_sge(uint32_t len)
{
	return (struct ib_uverbs_sge){ (uintptr_t)arena + PICK(0, 4095, ARENA - len), len, any(MR)->number };
}

static void post_sends(struct object *qp)
{
	struct {
		uint64_t response;
		uint32_t handle, wr_count, sge_count, wqe_size;
		struct ib_uverbs_send_wr wrs[CHAIN];
		struct ib_uverbs_sge sges[CHAIN];
	} command = { RESPONSE, qp->handle, CHAIN, CHAIN, sizeof(struct ib_uverbs_send_wr) };

	for (int index = 0; index < CHAIN; index++) {
		struct ib_uverbs_send_wr *wr = &command.wrs[index];
		uint32_t opcode = qp->is_datagram ? IBV_WR_SEND : below(IBV_WR_ATOMIC_FETCH_AND_ADD + 1);
		bool is_atomic = opcode >= IBV_WR_ATOMIC_CMP_AND_SWP;

		*wr = (struct ib_uverbs_send_wr){ .num_sge = 1, .opcode = opcode, .send_flags = below(8) };
		wr->send_flags |= below(8) ? 0 : IBV_SEND_INLINE;
		command.sges[index] = any_sge(is_atomic ? 8 : PICK(0, 1, 256, 256, 9000));
		wr->wr.rdma.remote_addr = (uintptr_t)arena + 8 * below(1024);
		*(is_atomic ? &wr->wr.atomic.rkey : &wr->wr.rdma.rkey) = any(MR)->number ^ !below(32);
		if (qp->is_datagram)
			wr->wr.ud = (typeof(wr->wr.ud)){ any(AH)->handle, any(QP)->number, QKEY };
	}
	send_command(IB_USER_VERBS_CMD_POST_SEND, &command, sizeof(command), 8);
}

static void post_receive(uint32_t verb, struct object *queue)
{
	struct {
		uint64_t response;
		uint32_t handle, wr_count, sge_count, wqe_size;
		struct ib_uverbs_recv_wr wr;
		struct ib_uverbs_sge sges[2];
	} command = { RESPONSE, queue->handle, 1, 2, sizeof(command.wr), { .num_sge = 2 }, { any_sge(1), any_sge(9000) } };

	send_command(verb, &command, sizeof(command), 8);
}

static void poll_cq(struct object *cq)
{
	static atomic_bool seen[2][256];

	if (SEND(POLL_CQ, 16, poll_cq, RESPONSE, cq->handle, 16))
		return;
	for (struct ib_uverbs_wc *wc = reply.polled.wc; wc < reply.polled.wc + reply.polled.count; wc++) {
		uint8_t code = wc->status ?: wc->opcode;

		if (!atomic_exchange(&seen[!wc->status][code], true))
			printf("%s %u\n", wc->status ? "status" : "opcode", code);
	}
}

static void do_something_rare(struct object *qp)
{
	uint64_t event[8];

	switch (below(7)) {
	case 0:
		return modify_qp(qp, below(IBV_QPS_UNKNOWN), PICK(IBV_QP_STATE, IBV_QP_ALT_PATH, LOAD_PATH));
	case 1:
		return (void)SEND(RESIZE_CQ, 8, resize_cq, RESPONSE, any(CQ)->handle, 1 + below(64));
	case 2:
		return (void)SEND(MODIFY_SRQ, 0, modify_srq, any(SRQ)->handle, below(4), below(16), below(8));
	case 3:
		return (void)SEND(REQ_NOTIFY_CQ, 0, req_notify_cq, any(CQ)->handle, below(2));
	case 4:
		SEND(ATTACH_MCAST, 24, attach_mcast, { 0xff, 0x12 }, qp->handle, 0xc100);
		return (void)SEND(DETACH_MCAST, 24, detach_mcast, { 0xff, 0x12 }, qp->handle, 0xc100);
	case 5:
		return (void)madvise(arena, ARENA, MADV_DONTNEED);
	default:
		while (read(context->async_fd, event, sizeof(event)) > 0 || read(channel->fd, event, sizeof(event)) > 0)
			;
	}
}

static void *fuzz(void *first_seed)
{
	seed = (uintptr_t)first_seed;
	for (;;) {
		struct object *qp = any(QP);

		switch (below(16)) {
		case 0 ... 1:
			replace_object();
			break;
		case 2:
			restart_qp(qp);
			restart_qp(peer_of(qp));
			break;
		case 3 ... 6:
			post_sends(qp);
			break;
		case 7 ... 9:
			post_receive(IB_USER_VERBS_CMD_POST_RECV, qp);
			break;
		case 10:
			post_receive(IB_USER_VERBS_CMD_POST_SRQ_RECV, any(SRQ));
			break;
		case 11 ... 14:
			poll_cq(any(CQ));
			break;
		default:
			do_something_rare(qp);
		}
	}
	return NULL;
}

int main(int argc, char **argv)
{
	pthread_t thread;

	if (argc != 2)
		errx(2, "usage: verbs_fuzz SEED");
	context = open_first_device();
	channel = NEED(ibv_create_comp_channel(context));
	lid = own_lid(context);
	MUST(fcntl(context->async_fd, F_SETFL, O_NONBLOCK));
	MUST(fcntl(channel->fd, F_SETFL, O_NONBLOCK));
	/* A region that is made too long runs into pages that cannot be pinned. */
	arena = mmap(NULL, 2 * ARENA, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	MUST(mprotect(arena, ARENA, PROT_READ | PROT_WRITE));
	for (uintptr_t index = 0; index < THREADS; index++)
		MUST(pthread_create(&thread, NULL, fuzz, (void *)(strtoul(argv[1], NULL, 0) * THREADS + index)));
	pause();
}
