/* SPDX-License-Identifier: GPL-2.0 */
/* What the test programs on libibverbs share. */
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <poll.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define COUNT(array) (sizeof(array) / sizeof(*(array)))

/* For a call that returns an object, and for one that returns an error number. */
#define NEED(call) ({ __auto_type made = (call); if (!made) err(1, #call); made; })
#define MUST(call) ({ int status = (call); if (status) errx(1, #call ": %s", strerror(abs(status))); })

#define ALL_RIGHTS \
	(IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC)
#define RC_TO_INIT (IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS)
#define RC_TO_RTR \
	(IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | \
	 IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER)
#define RC_TO_RTS \
	(IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | \
	 IBV_QP_MAX_QP_RD_ATOMIC)

static inline struct ibv_context *open_first_device(void)
{
	struct ibv_device **devices = NEED(ibv_get_device_list(NULL));

	setlinebuf(stdout);
	if (!devices[0])
		errx(1, "there is no RDMA device");
	return NEED(ibv_open_device(devices[0]));
}

static inline uint16_t own_lid(struct ibv_context *context)
{
	struct ibv_port_attr port;

	MUST(ibv_query_port(context, 1, &port));
	return port.lid;
}

static inline struct ibv_qp *create_qp(struct ibv_pd *pd, struct ibv_cq *cq, enum ibv_qp_type type, uint32_t depth)
{
	return ibv_create_qp(pd, &(struct ibv_qp_init_attr){
		.qp_type = type,
		.send_cq = cq,
		.recv_cq = cq,
		.sq_sig_all = 1,
		.cap = { depth, depth, 1, 1, 64 },
	});
}

/* Connects an RC QP through port 1. It gives up on a path after about two seconds. */
static inline void connect_qp(struct ibv_qp *qp, uint16_t lid, uint32_t number)
{
	struct ibv_qp_attr attr = {
		.port_num = 1,
		.qp_access_flags = ALL_RIGHTS,
		.ah_attr = { .port_num = 1, .dlid = lid },
		.path_mtu = IBV_MTU_1024,
		.dest_qp_num = number,
		.max_dest_rd_atomic = 1,
		.max_rd_atomic = 1,
		.min_rnr_timer = 12,
		.timeout = 16,
		.retry_cnt = 7,
		.rnr_retry = 7,
	};

	attr.qp_state = IBV_QPS_INIT;
	MUST(ibv_modify_qp(qp, &attr, RC_TO_INIT));
	attr.qp_state = IBV_QPS_RTR;
	MUST(ibv_modify_qp(qp, &attr, RC_TO_RTR));
	attr.qp_state = IBV_QPS_RTS;
	MUST(ibv_modify_qp(qp, &attr, RC_TO_RTS));
}

/* Sleeps until the CQ, which must have a channel, has a completion. */
static inline struct ibv_wc next_completion(struct ibv_cq *cq)
{
	for (;;) {
		struct ibv_wc wc;
		void *context;
		int count;

		MUST(ibv_req_notify_cq(cq, 0));
		count = ibv_poll_cq(cq, 1, &wc);
		if (count > 0)
			return wc;
		MUST(count);
		MUST(ibv_get_cq_event(cq->channel, &cq, &context));
		ibv_ack_cq_events(cq, 1);
	}
}
