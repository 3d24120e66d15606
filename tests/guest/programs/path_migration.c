// SPDX-License-Identifier: GPL-2.0
/*
 * Usage: path_migration LID ALTERNATE_LID
 *
 * Automatic path migration on plain libibverbs. Two of these exchange numbered messages through port 1, with an
 * alternate path through port 2. Each prints its QP number and reads the other's, and then waits for a line before
 * it starts and before it exits. They stop a hundred messages after both have migrated.
 */
#include "verbs.h"

#define ROUNDS_AFTERWARDS 100

struct message {
	uint32_t round;
	uint32_t has_migrated;
};

static struct {
	struct message sent, received;
} buffers;

static uint32_t read_number(void)
{
	char line[32];

	return strtoul(NEED(fgets(line, sizeof(line), stdin)), NULL, 0);
}

static struct ibv_qp_attr query(struct ibv_qp *qp)
{
	struct ibv_qp_init_attr init;
	struct ibv_qp_attr attr;

	MUST(ibv_query_qp(qp, &attr, IBV_QP_PATH_MIG_STATE | IBV_QP_PORT | IBV_QP_AV, &init));
	return attr;
}

static void load_alternate_path(struct ibv_qp *qp, uint16_t lid)
{
	struct ibv_qp_attr attr = {
		.alt_port_num = 2,
		.alt_ah_attr = { .port_num = 2, .dlid = lid },
		.alt_timeout = 18,
		.path_mig_state = IBV_MIG_REARM,
	};

	MUST(ibv_modify_qp(qp, &attr, IBV_QP_ALT_PATH | IBV_QP_PATH_MIG_STATE));
}

/* Sends one message and receives one. */
static void exchange(struct ibv_qp *qp, uint32_t key)
{
	struct ibv_sge from = { (uintptr_t)&buffers.sent, sizeof(struct message), key };
	struct ibv_sge to = { (uintptr_t)&buffers.received, sizeof(struct message), key };
	struct ibv_send_wr send = { .opcode = IBV_WR_SEND, .sg_list = &from, .num_sge = 1 }, *bad_send;
	struct ibv_recv_wr receive = { .sg_list = &to, .num_sge = 1 }, *bad_receive;

	MUST(ibv_post_recv(qp, &receive, &bad_receive));
	MUST(ibv_post_send(qp, &send, &bad_send));
	for (int left = 2; left; left--) {
		struct ibv_wc wc = next_completion(qp->send_cq);

		if (wc.status != IBV_WC_SUCCESS)
			errx(1, "round %u: %s", buffers.sent.round, ibv_wc_status_str(wc.status));
	}
	if (buffers.received.round != buffers.sent.round)
		errx(1, "round %u: got the message of round %u", buffers.sent.round, buffers.received.round);
	buffers.sent.round++;
}

static void handle_events(struct ibv_qp *qp)
{
	struct ibv_async_event event;

	while (!ibv_get_async_event(qp->context, &event)) {
		if (event.event_type == IBV_EVENT_PATH_MIG && event.element.qp == qp) {
			struct ibv_qp_attr attr = query(qp);

			printf("IBV_EVENT_PATH_MIG: now port %u to LID %u\n", attr.port_num, attr.ah_attr.dlid);
			buffers.sent.has_migrated = true;
		} else {
			printf("event: %s\n", ibv_event_type_str(event.event_type));
		}
		ibv_ack_async_event(&event);
	}
}

int main(int argc, char **argv)
{
	struct ibv_context *context = open_first_device();
	struct ibv_pd *pd = NEED(ibv_alloc_pd(context));
	struct ibv_mr *mr = NEED(ibv_reg_mr(pd, &buffers, sizeof(buffers), IBV_ACCESS_LOCAL_WRITE));
	struct ibv_comp_channel *channel = NEED(ibv_create_comp_channel(context));
	struct ibv_cq *cq = NEED(ibv_create_cq(context, 2, NULL, channel, 0));
	struct ibv_qp *qp = NEED(create_qp(pd, cq, IBV_QPT_RC, 1));

	if (argc != 3)
		errx(2, "usage: path_migration LID ALTERNATE_LID");
	MUST(fcntl(context->async_fd, F_SETFL, O_NONBLOCK));
	printf("QP %u\n", qp->qp_num);
	connect_qp(qp, strtoul(argv[1], NULL, 0), read_number());
	load_alternate_path(qp, strtoul(argv[2], NULL, 0));
	puts("ready");
	read_number();

	do
		exchange(qp, mr->lkey);
	while (query(qp).path_mig_state == IBV_MIG_REARM);
	puts("armed");
	do {
		handle_events(qp);
		exchange(qp, mr->lkey);
	} while (!buffers.sent.has_migrated || !buffers.received.has_migrated);
	for (int round = 0; round < ROUNDS_AFTERWARDS; round++)
		exchange(qp, mr->lkey);
	puts("done");
	read_number();
}
