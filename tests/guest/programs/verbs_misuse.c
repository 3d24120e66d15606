// SPDX-License-Identifier: GPL-2.0
/*
 * A program that does wrong things on libibverbs, and prints what comes of them.
 *
 *   verbs_misuse requests        Posts faulty work requests, and registers memory that cannot be pinned.
 *   verbs_misuse hoard KIND...   Creates objects of each kind until that fails, and then keeps them.
 */
#include "verbs.h"

#define PAGE 65536 /* A multiple of any page size. */
#define KERNEL_ADDRESS 0xffff888000100000

static struct ibv_context *context;
static struct ibv_pd *pd;
static struct ibv_cq *cq;
static char *memory;

/* Posts `wr` on a new QP that is connected to another. */
static void try_request(const char *name, struct ibv_send_wr wr, struct ibv_sge sge)
{
	struct ibv_qp *qp = NEED(create_qp(pd, cq, IBV_QPT_RC, 1));
	struct ibv_qp *peer = NEED(create_qp(pd, cq, IBV_QPT_RC, 1));
	struct ibv_send_wr *bad;
	int refusal;

	connect_qp(qp, own_lid(context), peer->qp_num);
	connect_qp(peer, own_lid(context), qp->qp_num);
	wr.sg_list = &sge;
	wr.num_sge = 1;
	refusal = ibv_post_send(qp, &wr, &bad);
	if (refusal) {
		printf("%s: refused: %s\n", name, strerror(refusal));
	} else {
		struct ibv_wc wc = next_completion(cq);

		if (wc.qp_num != qp->qp_num)
			errx(1, "%s: the completion names QP %u", name, wc.qp_num);
		printf("%s: %s\n", name, ibv_wc_status_str(wc.status));
	}
	MUST(ibv_destroy_qp(qp));
	MUST(ibv_destroy_qp(peer));
}

static struct ibv_sge sge_of(struct ibv_mr *mr, size_t offset, uint32_t len)
{
	return (struct ibv_sge){ (uintptr_t)mr->addr + offset, len, mr->lkey };
}

static void try_region(const char *name, void *start, size_t len)
{
	printf("%s: %s\n", name, ibv_reg_mr(pd, start, len, ALL_RIGHTS) ? "registered" : strerror(errno));
}

static void try_requests(void)
{
	char *constant = mmap(NULL, PAGE, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	struct ibv_mr *mr = NEED(ibv_reg_mr(pd, memory, PAGE, ALL_RIGHTS));
	struct ibv_mr *read_only = NEED(ibv_reg_mr(pd, constant, PAGE, IBV_ACCESS_REMOTE_READ));
	struct ibv_pd *other_pd = NEED(ibv_alloc_pd(context));
	struct ibv_mr *foreign = NEED(ibv_reg_mr(other_pd, memory, PAGE, ALL_RIGHTS));
	struct ibv_mr *gone = NEED(ibv_reg_mr(pd, memory, PAGE, ALL_RIGHTS));
	struct ibv_sge good = sge_of(mr, 0, 8), stale = sge_of(gone, 0, 8);
	struct ibv_send_wr write = { .opcode = IBV_WR_RDMA_WRITE, .wr.rdma = { (uintptr_t)memory + 8, mr->rkey } };
	struct ibv_send_wr read = write, inline_write = write;

	read.opcode = IBV_WR_RDMA_READ;
	inline_write.send_flags = IBV_SEND_INLINE;
	MUST(ibv_dereg_mr(gone));

	try_request("inline data", inline_write, (struct ibv_sge){ (uintptr_t)"arrived", 8, 0 });
	printf("it wrote: %s\n", memory + 8);
	try_request("inline data in the kernel", inline_write, (struct ibv_sge){ KERNEL_ADDRESS, 8, 0 });
	try_request("too much inline data", inline_write, sge_of(mr, 0, 65));
	try_request("past the region's end", write, sge_of(mr, PAGE - 7, 8));
	try_request("longer than any message", write, sge_of(mr, 0, UINT32_MAX));
	try_request("another PD's key", write, sge_of(foreign, 0, 8));
	try_request("a deregistered key", write, stale);
	try_request("a read into read-only memory", read, sge_of(read_only, 0, 8));
	/* The first region is the local DMA key of one of ib_mad's PDs. */
	try_request("the kernel's key", write, (struct ibv_sge){ KERNEL_ADDRESS, 8, 0x1000 });
	try_request("a local invalidation", (struct ibv_send_wr){ .opcode = IBV_WR_LOCAL_INV }, good);
	write.wr.rdma.remote_addr = (uintptr_t)constant;
	write.wr.rdma.rkey = read_only->rkey;
	try_request("a write to read-only memory", write, good);

	/* The region keeps its pages. */
	MUST(munmap(memory, PAGE));
	try_request("unmapped after registering", read, good);

	try_region("an unmapped region", memory, PAGE);
	try_region("a read-only region", constant, PAGE);
	try_region("a region in the kernel", (void *)KERNEL_ADDRESS, PAGE);
	try_region("a region that wraps around", constant, SIZE_MAX);
	try_region("an enormous region", constant, (size_t)1 << 46);
}

static bool create(const char *kind)
{
	if (!strcmp(kind, "pd"))
		return ibv_alloc_pd(context);
	if (!strcmp(kind, "ah"))
		return ibv_create_ah(pd, &(struct ibv_ah_attr){ .port_num = 1, .dlid = 1 });
	if (!strcmp(kind, "cq"))
		return ibv_create_cq(context, 1, NULL, NULL, 0);
	if (!strcmp(kind, "srq"))
		return ibv_create_srq(pd, &(struct ibv_srq_init_attr){ .attr = { 1, 1 } });
	if (!strcmp(kind, "qp"))
		return create_qp(pd, cq, IBV_QPT_RC, 1);
	if (!strcmp(kind, "deep-qp"))
		return create_qp(pd, cq, IBV_QPT_RC, 8192);
	if (!strcmp(kind, "mr"))
		return ibv_reg_mr(pd, memory, 1, ALL_RIGHTS);
	if (!strcmp(kind, "large-mr"))
		return ibv_reg_mr(pd, memory, 16 * PAGE, ALL_RIGHTS);
	errx(2, "no kind of object is called %s", kind);
}

int main(int argc, char **argv)
{
	struct ibv_comp_channel *channel;

	context = open_first_device();
	pd = NEED(ibv_alloc_pd(context));
	channel = NEED(ibv_create_comp_channel(context));
	cq = NEED(ibv_create_cq(context, 2, NULL, channel, 0));
	memory = mmap(NULL, 16 * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	if (argc == 2 && !strcmp(argv[1], "requests")) {
		try_requests();
		return 0;
	}
	if (argc < 3 || strcmp(argv[1], "hoard"))
		errx(2, "usage: verbs_misuse requests | hoard KIND...");
	for (char **kind = argv + 2; *kind; kind++) {
		unsigned int count = 0;

		while (create(*kind))
			count++;
		printf("%s: %u, then %s\n", *kind, count, strerror(errno));
	}
	puts("holding");
	pause();
}
