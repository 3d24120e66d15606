/* SPDX-License-Identifier: GPL-2.0 */
#ifndef VERBS_PEER_H
#define VERBS_PEER_H

#define pr_fmt(fmt) KBUILD_MODNAME ": " fmt

#include <linux/completion.h>
#include <rdma/ib_cm.h>
#include <rdma/ib_verbs.h>

#define SEND_SLOTS	64
#define RECV_SLOTS	128
/* One send in this many is signalled, and receives are posted this many at a time. */
#define BATCH		32

enum mode { MODE_PING, MODE_STREAM, MODE_WRITE };

struct workload {
	enum mode mode;
	u32 count;
	u32 size;
	enum ib_poll_context poll;
};

struct slot {
	struct ib_sge sge;
	void *data;
	u64 dma;
};

/* One end of a connection. Once it is established, only its CQ's handlers write to it. */
struct end {
	struct workload work;
	bool client;

	struct ib_cm_id *cm_id;
	struct ib_pd *pd;
	struct ib_cq *cq;
	struct ib_qp *qp;
	struct ib_cqe send_cqe, recv_cqe;
	struct slot send[SEND_SLOTS], recv[RECV_SLOTS];
	struct ib_rdma_wr send_wr[SEND_SLOTS];
	struct ib_recv_wr recv_wr[RECV_SLOTS];
	unsigned int send_flags;
	/* What a server exposes for RDMA WRITE. */
	struct slot region;
	struct ib_mr *mr;

	u32 sends_posted, sends_retired;
	u32 recvs_posted, recvs_completed;
	/* Messages that have arrived and were right. */
	u32 verified;
	/* A client may have sent this many messages; a server has allowed that many. */
	u32 credit;

	u64 start_ns, elapsed_ns;
	int error;
	struct completion done;
};

/* traffic.c */
int end_open(struct end *end, struct ib_device *device);
void end_close(struct end *end);
int end_post_receives(struct end *end);
void end_start(struct end *end);
void end_finish(struct end *end, int error);

/* connect.c */
int end_listen(struct end *end, struct ib_device *device, __be64 service_id,
	       struct ib_cm_id **listener);
int end_connect(struct end *end, const struct ib_gid_attr *local, const union ib_gid *peer,
		__be64 service_id, const void *private_data, u8 private_data_len);

#endif
