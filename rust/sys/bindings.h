/* SPDX-License-Identifier: GPL-2.0 */
/*
 * The input of bindgen: the RDMA headers, and the C shims that wrap macros and inline functions.
 * A shim or constant called rust_rdma_NAME appears in Rust as NAME.
 */
#ifndef RUST_RDMA_BINDINGS_H
#define RUST_RDMA_BINDINGS_H

#include <asm/ioctls.h>
#include <linux/blk_types.h>
#include <rdma/ib_addr.h>
#include <rdma/ib_cache.h>
#include <rdma/ib_cm.h>
#include <rdma/ib_sa.h>
#include <rdma/ib_verbs.h>
#include <rdma/rdma_cm.h>
#include <rdma/rw.h>

#ifdef __BINDGEN__
/* bindgen cannot evaluate these macros, but it can evaluate constants. These are big-endian. */
#define CONSTANT(name) const __be64 rust_rdma_##name = name
CONSTANT(IB_CM_ASSIGN_SERVICE_ID);
CONSTANT(IB_SERVICE_ID_AGN_MASK);
CONSTANT(IB_SA_PATH_REC_DGID);
CONSTANT(IB_SA_PATH_REC_SGID);
CONSTANT(IB_SA_PATH_REC_DLID);
CONSTANT(IB_SA_PATH_REC_REVERSIBLE);
CONSTANT(IB_SA_PATH_REC_NUMB_PATH);
CONSTANT(IB_SA_PATH_REC_PKEY);
CONSTANT(IB_SA_PATH_REC_SL);
CONSTANT(IB_SA_PATH_REC_SERVICE_ID);
CONSTANT(IB_SA_PATH_REC_QOS_CLASS);
const fmode_t rust_rdma_FMODE_READ = FMODE_READ;
const fmode_t rust_rdma_FMODE_WRITE = FMODE_WRITE;
const fmode_t rust_rdma_FMODE_NOWAIT = FMODE_NOWAIT;
const int rust_rdma_IOCB_NOWAIT = IOCB_NOWAIT;
const blk_opf_t rust_rdma_BIO_READ = REQ_OP_READ;
/* Somebody waits for each write, so the block layer must not throttle it like writeback. */
const blk_opf_t rust_rdma_BIO_WRITE = REQ_OP_WRITE | REQ_SYNC | REQ_IDLE;
const blk_opf_t rust_rdma_BIO_WRITE_FUA = REQ_OP_WRITE | REQ_SYNC | REQ_IDLE | REQ_FUA;
const blk_opf_t rust_rdma_BIO_FLUSH = REQ_OP_WRITE | REQ_PREFLUSH;
#endif

/* block.c */
#define RUST_RDMA_BIO_PAD 192

struct rust_rdma_disk;

struct rust_rdma_bio_owner {
	struct rust_rdma_disk *disk;
	struct bio *bio;
	void (*end)(struct rust_rdma_bio_owner *owner, int status);
};

int rust_rdma_disks_init(void);
void rust_rdma_disks_exit(void);
struct rust_rdma_disk *rust_rdma_disk_open(const char *path, bool is_writable, struct module *owner);
void rust_rdma_disk_close(struct rust_rdma_disk *disk);
void rust_rdma_disk_limits(struct rust_rdma_disk *disk, u32 *block_size, u32 *dma_mask);
u64 rust_rdma_disk_size(struct rust_rdma_disk *disk);
struct rust_rdma_bio_owner *rust_rdma_disk_bio(struct rust_rdma_disk *disk, blk_opf_t flags, u64 offset,
					       u16 segments);

/* kernel.c */
struct rust_rdma_handler_mark {
	struct hlist_node node;
	struct task_struct *task;
};

void rust_rdma_spin_lock_bh(spinlock_t *lock);
void rust_rdma_spin_unlock_bh(spinlock_t *lock);
bool rust_rdma_spin_trylock_bh(spinlock_t *lock);
bool rust_rdma_in_atomic_context(void);
bool rust_rdma_may_lock_bh(void);
bool rust_rdma_may_enter_handler(void);
void rust_rdma_handler_enter(struct rust_rdma_handler_mark *mark);
void rust_rdma_handler_exit(struct rust_rdma_handler_mark *mark);
void rust_rdma_ratelimit_init(struct ratelimit_state *state, int burst);
size_t rust_rdma_copy_from_iter_nofault(void *to, size_t len, struct iov_iter *from);
size_t rust_rdma_copy_to_iter_nofault(const void *from, size_t len, struct iov_iter *to);
bool rust_rdma_within_module(unsigned long address, const struct module *module);
void *rust_rdma_kzalloc_mayfail(size_t size);
void rust_rdma_sg_set_dma(struct scatterlist *sg, dma_addr_t address, unsigned int len);
void rust_rdma_sg_get_dma(const struct scatterlist *sg, struct ib_sge *out);
void rust_rdma_sg_set_page(struct scatterlist *sg, struct page *page, unsigned int len, unsigned int offset);
struct page *rust_rdma_virt_to_page(const void *address);
struct workqueue_struct *rust_rdma_alloc_reclaim_workqueue(const char *name);
unsigned int rust_rdma_memalloc_noio_save(void);
void rust_rdma_memalloc_noio_restore(unsigned int flags);
char *rust_rdma_class_devnode(const struct device *device, umode_t *mode);
void rust_rdma_timer_setup(struct timer_list *timer, void (*expired)(struct timer_list *));
void rust_rdma_timer_arm(struct timer_list *timer, unsigned int ms);
void rust_rdma_device_attr_init(struct device_attribute *attr,
				ssize_t (*show)(struct device *, struct device_attribute *, char *),
				ssize_t (*store)(struct device *, struct device_attribute *, const char *, size_t));
void rust_rdma_kobj_attr_init(struct kobj_attribute *attr,
			      ssize_t (*show)(struct kobject *, struct kobj_attribute *, char *),
			      ssize_t (*store)(struct kobject *, struct kobj_attribute *, const char *, size_t));
int rust_rdma_process_exit_code(struct task_struct *task);
bool rust_rdma_terminating_signal_pending(void);
void rust_rdma_msleep_killable_freezable(unsigned int ms);
unsigned long rust_rdma_file_count(struct file *file);
bool rust_rdma_path_is_taken(const char *name, dev_t number);
void *rust_rdma_memcg_get_current(void);
void rust_rdma_memcg_get(void *memcg);
void rust_rdma_memcg_put(void *memcg);
void *rust_rdma_set_active_memcg(void *memcg);
unsigned long rust_rdma_total_ram(void);

/* key.c */
void *rust_rdma_hmac_key_request(const char *description);
void rust_rdma_hmac_sign(const void *hmac, const u8 *message, size_t len, u8 *digest);

/* net.c */
struct rust_rdma_netdev {
	char name[IFNAMSIZ];
	int ifindex;
	enum ib_mtu roce_mtu;
	/* Both are 0 unless this is an IPoIB interface. */
	u64 ipoib_guid;
	u16 ipoib_pkey;
};

bool rust_rdma_in_initial_netns(void);
bool rust_rdma_netdev_by_name(const char *name, struct rust_rdma_netdev *out);
bool rust_rdma_netdev_by_index(int ifindex, struct rust_rdma_netdev *out);
bool rust_rdma_netdev_of_gid(const struct ib_gid_attr *gid, struct rust_rdma_netdev *out);
bool rust_rdma_port_netdev_is_foreign(struct ib_device *device, u32 port);
int rust_rdma_roce_route_mtu(const struct ib_gid_attr *source, const union ib_gid *dgid);
int rust_rdma_cma_roce_route(const struct rdma_cm_id *id);
u64 rust_rdma_cma_read_socket(const struct rdma_cm_id *id);
void rust_rdma_address_notifier(struct notifier_block *block, bool is_ipv6, bool is_on);
void rust_rdma_rdma_gid2ip(struct sockaddr *out, const union ib_gid *gid);
bool rust_rdma_ip_source(int ifindex, const union ib_gid *peer, union ib_gid *out);
int rust_rdma_ip_interface(const union ib_gid *address, int ifindex);
bool rust_rdma_may_bind_port(u16 port);
void rust_rdma_local_port_range(int *low, int *high);
u8 rust_rdma_tos_to_sl(int ifindex, u8 tos);

/* socket.c. A "sk" is a struct sock, and "data" is what create() has stored for it. */
#define RUST_RDMA_OPTION_SIZE 256

struct rust_rdma_socket_ops {
	int buffer;
	int (*create)(void *sk, void **data);
	void (*close)(void *data, void *sk, long linger);
	void (*destroy)(void *data);
	int (*bind)(void *data, const u8 *address, size_t len);
	int (*listen)(void *data, unsigned int backlog);
	int (*accept)(void *data, void *new_data, void *sk, long timeout);
	int (*connect)(void *data, const u8 *address, size_t len, void *sk, long timeout);
	int (*name)(void *data, int peer, u8 *out);
	int (*send)(void *data, struct iov_iter *from, unsigned int flags, void *sk, long timeout);
	int (*receive)(void *data, struct iov_iter *to, unsigned int flags, unsigned int *result_flags, void *sk,
		       long timeout);
	u32 (*poll)(void *data);
	int (*ioctl)(void *data, unsigned int command, int *result);
	int (*set_option)(void *data, int level, int name, const u8 *value, size_t len);
	int (*option)(void *data, int level, int name, u8 *value);
	int (*shutdown)(void *data, int how);
	void (*list)(struct seq_file *file);
};

struct rust_rdma_sock_buffers {
	size_t send, receive, low_water;
};

struct rust_rdma_sock_description {
	bool is_ipv6, is_ipv6_only, has_messages, is_in_initial_netns;
	bool reuses_address, reuses_port, aborts_on_close;
	u32 interface, uid;
	u64 inode;
};

int rust_rdma_protocol_register(const struct rust_rdma_socket_ops *ops, struct module *owner, const char *name,
				u8 number);
void rust_rdma_protocol_unregister(void);
void rust_rdma_sock_hold(void *sk);
void rust_rdma_sock_put(void *sk);
void rust_rdma_sock_buffers(void *sk, struct rust_rdma_sock_buffers *out);
void rust_rdma_sock_describe(void *sk, struct rust_rdma_sock_description *out);
void rust_rdma_sock_set_listening(void *sk, bool is_listening);
void rust_rdma_sock_set_error(void *sk, int error);
int rust_rdma_sock_error(void *sk);
void rust_rdma_sock_wake(void *sk, u32 mask);
u32 rust_rdma_sock_events(void *sk);
int rust_rdma_sock_wait(void *sk, u32 seen, long *timeout);
int rust_rdma_sock_busy_wait(void *sk, u32 seen, long *timeout);

/* trace.c */
extern struct tracepoint __tracepoint_tandem_frame_sent, __tracepoint_tandem_frame_received;
void rust_rdma_trace_frame(bool sent, u32 qpn, u32 len, u16 credits, u16 flags, u64 sequence, u64 acknowledged);
void rust_rdma_trace_state(const char *endpoint, const char *state);

/* verbs.c */
bool rust_rdma_rdma_is_port_valid(const struct ib_device *device, u32 port);
bool rust_rdma_rdma_protocol_ib(const struct ib_device *device, u32 port);
bool rust_rdma_rdma_protocol_roce_udp_encap(const struct ib_device *device, u32 port);
bool rust_rdma_rdma_protocol_iwarp(const struct ib_device *device, u32 port);
bool rust_rdma_rdma_is_grh_required(const struct ib_device *device, u32 port);
u8 rust_rdma_req_rnr_retry_count(const struct ib_cm_req_event_param *request);
int rust_rdma_ib_dealloc_pd(struct ib_pd *pd);
void rust_rdma_cq_pause(struct ib_cq *cq);
void rust_rdma_cq_resume(struct ib_cq *cq);
void rust_rdma_cq_stop(struct ib_cq *cq);
int rust_rdma_ib_destroy_qp(struct ib_qp *qp);
int rust_rdma_ib_dereg_mr(struct ib_mr *mr);
void rust_rdma_ib_update_fast_reg_key(struct ib_mr *mr, u8 key);
int rust_rdma_ib_post_send(struct ib_qp *qp, const struct ib_send_wr *wr, const struct ib_send_wr **bad);
int rust_rdma_ib_post_recv(struct ib_qp *qp, const struct ib_recv_wr *wr, const struct ib_recv_wr **bad);
u64 rust_rdma_ib_dma_map_single(struct ib_device *device, void *memory, size_t size,
				enum dma_data_direction direction);
int rust_rdma_ib_dma_map_sg(struct ib_device *device, struct scatterlist *sg, int count,
			    enum dma_data_direction direction);
void rust_rdma_ib_dma_unmap_sg(struct ib_device *device, struct scatterlist *sg, int count,
			       enum dma_data_direction direction);
size_t rust_rdma_ib_dma_max_mapping_size(struct ib_device *device);
int rust_rdma_ib_dma_mapping_error(struct ib_device *device, u64 address);
bool rust_rdma_ib_dma_need_sync(struct ib_device *device, u64 address);
void rust_rdma_ib_dma_unmap_unsynced(struct ib_device *device, u64 address, size_t size,
				     enum dma_data_direction direction);
void rust_rdma_ib_dma_sync_single_for_cpu(struct ib_device *device, u64 address, size_t size,
					  enum dma_data_direction direction);
void rust_rdma_ib_dma_sync_single_for_device(struct ib_device *device, u64 address, size_t size,
					     enum dma_data_direction direction);
bool rust_rdma_qp1_has_failed(struct ib_device *device, u32 port);
void rust_rdma_cm_id_silence(struct ib_cm_id *id);

#endif
