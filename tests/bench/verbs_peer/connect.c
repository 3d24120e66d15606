// SPDX-License-Identifier: GPL-2.0
/* Connecting through ib_cm, over RoCE v2. */

#include "peer.h"

#include <rdma/ib_addr.h>

/* Exponents: 4.096 us * 2^n. */
#define CM_TIMEOUT		18
#define PACKET_LIFE_TIME	16

#define RESOLVE_TIMEOUT_MS	10000

static int move_qp(struct end *end, enum ib_qp_state state)
{
	struct ib_qp_attr attr = { .qp_state = state };
	int mask, error;

	error = ib_cm_init_qp_attr(end->cm_id, &attr, &mask);
	/* Each end announces its QP number as the first PSN that it expects. */
	if (state == IB_QPS_RTR)
		attr.rq_psn = end->qp->qp_num;
	return error ?: ib_modify_qp(end->qp, &attr, mask);
}

static int make_ready(struct end *end)
{
	return move_qp(end, IB_QPS_INIT) ?: end_post_receives(end) ?:
	       move_qp(end, IB_QPS_RTR) ?: move_qp(end, IB_QPS_RTS);
}

static int send_reply(struct end *end)
{
	struct ib_cm_rep_param reply = {
		.qp_num = end->qp->qp_num,
		.starting_psn = end->qp->qp_num,
		.rnr_retry_count = 7,
	};

	return ib_send_cm_rep(end->cm_id, &reply);
}

static int handle_event(struct ib_cm_id *id, const struct ib_cm_event *event)
{
	struct end *end = id->context;
	int error = 0;

	switch (event->event) {
	case IB_CM_REQ_RECEIVED:
		/* ib_cm rejects and destroys an ID for which this fails. */
		if (cmpxchg(&end->cm_id, NULL, id))
			return -EBUSY;
		error = make_ready(end) ?: send_reply(end);
		break;
	case IB_CM_REP_RECEIVED:
		error = make_ready(end) ?: ib_send_cm_rtu(id, NULL, 0);
		break;
	case IB_CM_RTU_RECEIVED:
		end_start(end);
		break;
	case IB_CM_REJ_RECEIVED:
		pr_err("rejected: %s (%d), private data %*phN\n",
		       ibcm_reject_msg(event->param.rej_rcvd.reason), event->param.rej_rcvd.reason,
		       64, event->private_data);
		error = -ECONNREFUSED;
		break;
	case IB_CM_REQ_ERROR:
	case IB_CM_REP_ERROR:
		error = -ETIMEDOUT;
		break;
	case IB_CM_DREQ_RECEIVED:
		ib_send_cm_drep(id, NULL, 0);
		error = -ECONNRESET;
		break;
	default:
		break;
	}
	if (error)
		end_finish(end, error);
	return 0;
}

int end_listen(struct end *end, struct ib_device *device, __be64 service_id,
	       struct ib_cm_id **listener)
{
	*listener = ib_create_cm_id(device, handle_event, end);
	return PTR_ERR_OR_ZERO(*listener) ?: ib_cm_listen(*listener, service_id);
}

struct resolution {
	struct completion done;
	int status;
};

static void resolved(int status, struct sockaddr *source, struct rdma_dev_addr *link, void *context)
{
	struct resolution *resolution = context;

	resolution->status = status;
	complete(&resolution->done);
}

static int resolve_mac(struct sa_path_rec *path, const struct ib_gid_attr *local)
{
	struct rdma_dev_addr link = { .net = &init_net, .sgid_attr = local };
	struct sockaddr_storage source, destination;
	struct resolution resolution;
	int error;

	init_completion(&resolution.done);
	rdma_gid2ip((struct sockaddr *)&source, &path->sgid);
	rdma_gid2ip((struct sockaddr *)&destination, &path->dgid);
	error = rdma_resolve_ip((struct sockaddr *)&source, (struct sockaddr *)&destination, &link,
				RESOLVE_TIMEOUT_MS, resolved, true, &resolution);
	if (error)
		return error;
	wait_for_completion(&resolution.done);
	/* Waits for the callback to return. */
	rdma_addr_cancel(&link);
	sa_path_set_dmac(path, link.dst_dev_addr);
	return resolution.status;
}

int end_connect(struct end *end, const struct ib_gid_attr *local, const union ib_gid *peer,
		__be64 service_id, const void *private_data, u8 private_data_len)
{
	struct sa_path_rec path = {
		.rec_type = SA_PATH_REC_TYPE_ROCE_V2,
		.sgid = local->gid,
		.dgid = *peer,
		.hop_limit = 64,
		.reversible = 1,
		.pkey = cpu_to_be16(IB_DEFAULT_PKEY_FULL),
		.packet_life_time = PACKET_LIFE_TIME,
	};
	struct ib_cm_req_param request = {
		.primary_path = &path,
		.ppath_sgid_attr = local,
		.service_id = service_id,
		.qp_num = end->qp->qp_num,
		.qp_type = IB_QPT_RC,
		.starting_psn = end->qp->qp_num,
		.private_data = private_data,
		.private_data_len = private_data_len,
		.remote_cm_response_timeout = CM_TIMEOUT,
		.local_cm_response_timeout = CM_TIMEOUT,
		.retry_count = 7,
		.rnr_retry_count = 7,
		.max_cm_retries = 15,
	};
	struct ib_port_attr port;
	int error;

	error = resolve_mac(&path, local) ?: ib_query_port(local->device, local->port_num, &port);
	if (error)
		return error;
	path.mtu = port.active_mtu;

	end->cm_id = ib_create_cm_id(local->device, handle_event, end);
	return PTR_ERR_OR_ZERO(end->cm_id) ?: ib_send_cm_req(end->cm_id, &request);
}
