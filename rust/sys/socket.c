// SPDX-License-Identifier: GPL-2.0
/*
 * Shims for one IP protocol whose sockets are implemented in Rust. struct sock is opaque to Rust, so these
 * functions unpack each call's arguments. They decide nothing.
 */
#include "bindings.h"

#include <linux/proc_fs.h>
#include <linux/sched/stat.h>
#include <net/busy_poll.h>
#include <net/inet_common.h>
#include <net/protocol.h>

struct rust_sock {
	struct inet_sock inet;
	void *data;
	/* Counts the wake-ups, so that a task can sleep without holding the lock of what it waits for. */
	atomic_t events;
	struct ipv6_pinfo inet6;
};

static const struct rust_rdma_socket_ops *rust;
static struct proto protocol;
static struct proto_ops operations[2];
static struct inet_protosw switches[2][2];

static struct rust_sock *rust_sk(struct sock *sk)
{
	return container_of(sk, struct rust_sock, inet.sk);
}

static void *data(struct socket *sock)
{
	return rust_sk(sock->sk)->data;
}

static int init_sock(struct sock *sk)
{
	sk->sk_sndbuf = sk->sk_rcvbuf = rust->buffer;
	return rust->create(sk, &rust_sk(sk)->data);
}

static void close_sock(struct sock *sk, long linger)
{
	if (rust_sk(sk)->data)
		rust->close(rust_sk(sk)->data, sk, linger);
	sk_common_release(sk);
}

static void destroy_sock(struct sock *sk)
{
	if (rust_sk(sk)->data)
		rust->destroy(rust_sk(sk)->data);
	sk->sk_state = TCP_CLOSE;
}

static void unhash_sock(struct sock *sk)
{
}

static int ioctl_sock(struct sock *sk, int command, int *result)
{
	return rust->ioctl(rust_sk(sk)->data, command, result);
}

static int bind(struct socket *sock, struct sockaddr_unsized *address, int len)
{
	return rust->bind(data(sock), (u8 *)address, len);
}

static int connect(struct socket *sock, struct sockaddr_unsized *address, int len, int flags)
{
	return rust->connect(data(sock), (u8 *)address, len, sock->sk, sock_sndtimeo(sock->sk, flags & O_NONBLOCK));
}

static int listen(struct socket *sock, int backlog)
{
	return rust->listen(data(sock), backlog);
}

static void inherit(struct sock *sk, struct sock *listener)
{
	sk->sk_protocol = listener->sk_protocol;
	sk->sk_destruct = listener->sk_destruct;
	sk->sk_sndbuf = READ_ONCE(listener->sk_sndbuf);
	sk->sk_rcvbuf = READ_ONCE(listener->sk_rcvbuf);
	sk->sk_sndtimeo = READ_ONCE(listener->sk_sndtimeo);
	sk->sk_rcvtimeo = READ_ONCE(listener->sk_rcvtimeo);
	sk->sk_rcvlowat = READ_ONCE(listener->sk_rcvlowat);
	sk->sk_lingertime = READ_ONCE(listener->sk_lingertime);
	sk->sk_bound_dev_if = READ_ONCE(listener->sk_bound_dev_if);
#ifdef CONFIG_NET_RX_BUSY_POLL
	sk->sk_ll_usec = READ_ONCE(listener->sk_ll_usec);
#endif
	sk->sk_reuse = listener->sk_reuse;
	sk->sk_reuseport = listener->sk_reuseport;
	sock_valbool_flag(sk, SOCK_LINGER, sock_flag(listener, SOCK_LINGER));
	sock_valbool_flag(sk, SOCK_KEEPOPEN, sock_flag(listener, SOCK_KEEPOPEN));
#if IS_ENABLED(CONFIG_IPV6)
	if (sk->sk_family == AF_INET6)
		inet_sk(sk)->pinet6 = &rust_sk(sk)->inet6;
#endif
}

/* On failure, the caller releases @new, and with it the new sock. */
static int accept(struct socket *sock, struct socket *new, struct proto_accept_arg *arg)
{
	struct sock *listener = sock->sk;
	struct sock *sk = sk_alloc(sock_net(listener), listener->sk_family, GFP_KERNEL, &protocol, arg->kern);

	if (!sk)
		return -ENOMEM;
	sock_init_data(new, sk);
	inherit(sk, listener);
	security_sk_clone(listener, sk);
	security_sock_graft(sk, new);
	return rust->create(sk, &rust_sk(sk)->data) ?:
		       rust->accept(data(sock), data(new), listener, sock_rcvtimeo(listener, arg->flags & O_NONBLOCK));
}

static int get_name(struct socket *sock, struct sockaddr *address, int peer)
{
	return rust->name(data(sock), peer, (u8 *)address);
}

static __poll_t poll(struct file *file, struct socket *sock, poll_table *table)
{
	struct sock *sk = sock->sk;
	__poll_t mask;

	sock_poll_wait(file, sock, table);
	mask = (__force __poll_t)rust->poll(data(sock));
	/* As in TCP, a listener does not report the error of an earlier connection. */
	return READ_ONCE(sk->sk_err) && READ_ONCE(sk->sk_state) != TCP_LISTEN ? mask | EPOLLERR : mask;
}

static int shutdown(struct socket *sock, int how)
{
	return rust->shutdown(data(sock), how);
}

static int setsockopt(struct socket *sock, int level, int name, sockptr_t from, unsigned int len)
{
	u8 value[RUST_RDMA_OPTION_SIZE];

	len = min(len, sizeof(value));
	if (copy_from_sockptr(value, from, len))
		return -EFAULT;
	return rust->set_option(data(sock), level, name, value, len);
}

static int getsockopt(struct socket *sock, int level, int name, char __user *to, int __user *room)
{
	u8 value[RUST_RDMA_OPTION_SIZE] = {};
	int len, size;

	if (get_user(size, room))
		return -EFAULT;
	if (size < 0)
		return -EINVAL;
	len = rust->option(data(sock), level, name, value);
	if (len < 0)
		return len;
	len = min3(len, size, (int)sizeof(value));
	return put_user(len, room) || copy_to_user(to, value, len) ? -EFAULT : 0;
}

static int sendmsg(struct socket *sock, struct msghdr *msg, size_t len)
{
	struct sock *sk = sock->sk;
	int flags = msg->msg_flags, sent;

	sent = rust->send(data(sock), &msg->msg_iter, flags, sk, sock_sndtimeo(sk, flags & MSG_DONTWAIT));
	return sent < 0 ? sk_stream_error(sk, flags, sent) : sent;
}

static int recvmsg(struct socket *sock, struct msghdr *msg, size_t len, int flags)
{
	return rust->receive(data(sock), &msg->msg_iter, flags, &msg->msg_flags, sock->sk,
			     sock_rcvtimeo(sock->sk, flags & MSG_DONTWAIT));
}

/* A reader may be waiting for more than the new mark. */
static int set_rcvlowat(struct sock *sk, int len)
{
	WRITE_ONCE(sk->sk_rcvlowat, len ?: 1);
	rust_rdma_sock_wake(sk, (__force u32)(EPOLLIN | EPOLLRDNORM));
	return 0;
}

static int show_sockets(struct seq_file *file, void *unused)
{
	rust->list(file);
	return 0;
}

static const struct proto_ops common_operations = {
	.release = inet_release,
	.bind = bind,
	.connect = connect,
	.socketpair = sock_no_socketpair,
	.accept = accept,
	.getname = get_name,
	.poll = poll,
	.listen = listen,
	.shutdown = shutdown,
	.setsockopt = setsockopt,
	.getsockopt = getsockopt,
	.sendmsg = sendmsg,
	.recvmsg = recvmsg,
	.mmap = sock_no_mmap,
	.set_rcvlowat = set_rcvlowat,
};

static void add_family(int index, int family, int number)
{
	operations[index] = common_operations;
	operations[index].family = family;
	operations[index].owner = protocol.owner;
	operations[index].ioctl = IS_ENABLED(CONFIG_IPV6) && family == PF_INET6 ? inet6_ioctl : inet_ioctl;
	for (int i = 0; i < 2; i++) {
		switches[index][i] = (struct inet_protosw){
			.type = i ? SOCK_SEQPACKET : SOCK_STREAM,
			.protocol = number,
			.prot = &protocol,
			.ops = &operations[index],
		};
		/* Both fail only for an invalid type, or for the number of TCP or UDP. */
		if (family == PF_INET)
			inet_register_protosw(&switches[index][i]);
		else if (IS_ENABLED(CONFIG_IPV6))
			inet6_register_protosw(&switches[index][i]);
	}
}

/* Also creates /proc/net/@name. There can be only one such protocol at a time. */
int rust_rdma_protocol_register(const struct rust_rdma_socket_ops *ops, struct module *owner, const char *name,
				u8 number)
{
	int err;

	if (cmpxchg(&rust, NULL, ops))
		return -EBUSY;
	protocol = (struct proto){
		.owner = owner,
		.init = init_sock,
		.close = close_sock,
		.destroy = destroy_sock,
		.unhash = unhash_sock,
		.ioctl = ioctl_sock,
		.obj_size = sizeof(struct rust_sock),
		.ipv6_pinfo_offset = offsetof(struct rust_sock, inet6),
	};
	strscpy(protocol.name, name);
	err = proto_register(&protocol, true);
	if (!err && !proc_create_single(protocol.name, 0444, init_net.proc_net, show_sockets) &&
	    IS_ENABLED(CONFIG_PROC_FS)) {
		proto_unregister(&protocol);
		err = -ENOMEM;
	}
	if (err) {
		smp_store_release(&rust, NULL);
		return err;
	}
	add_family(0, PF_INET, number);
	add_family(1, PF_INET6, number);
	return 0;
}

void rust_rdma_protocol_unregister(void)
{
	for (int i = 0; i < 2; i++) {
		inet_unregister_protosw(&switches[0][i]);
		if (IS_ENABLED(CONFIG_IPV6))
			inet6_unregister_protosw(&switches[1][i]);
	}
	remove_proc_entry(protocol.name, init_net.proc_net);
	/*
	 * inet_create() uses the slab after it has left RCU, and before it has a reference to the module. This
	 * waits for a task that was preempted there. Nothing can wait for one that sleeps in the allocation.
	 */
	synchronize_rcu_tasks();
#ifdef CONFIG_MODULE_UNLOAD
	/* Each sock has such a reference. While there may be one, the rest must stay. */
	if (module_refcount(protocol.owner) <= 0) {
		proto_unregister(&protocol);
		smp_store_release(&rust, NULL);
	}
#endif
}

void rust_rdma_sock_hold(void *sk)
{
	sock_hold(sk);
}

void rust_rdma_sock_put(void *sk)
{
	sock_put(sk);
}

void rust_rdma_sock_buffers(void *sock, struct rust_rdma_sock_buffers *out)
{
	struct sock *sk = sock;

	out->send = READ_ONCE(sk->sk_sndbuf);
	out->receive = READ_ONCE(sk->sk_rcvbuf);
	out->low_water = READ_ONCE(sk->sk_rcvlowat);
}

void rust_rdma_sock_describe(void *sock, struct rust_rdma_sock_description *out)
{
	struct sock *sk = sock;

	out->is_ipv6 = sk->sk_family == AF_INET6;
	out->is_ipv6_only = sk->sk_ipv6only;
	out->has_messages = sk->sk_type == SOCK_SEQPACKET;
	out->is_in_initial_netns = net_eq(sock_net(sk), &init_net);
	out->reuses_address = sk->sk_reuse;
	out->reuses_port = sk->sk_reuseport;
	out->aborts_on_close = sock_flag(sk, SOCK_LINGER) && !READ_ONCE(sk->sk_lingertime);
	out->interface = READ_ONCE(sk->sk_bound_dev_if);
	out->uid = from_kuid_munged(&init_user_ns, sk_uid(sk));
	out->inode = sock_i_ino(sk);
}

/* Only SO_ACCEPTCONN and poll() read the state. */
void rust_rdma_sock_set_listening(void *sk, bool is_listening)
{
	WRITE_ONCE(((struct sock *)sk)->sk_state, is_listening ? TCP_LISTEN : TCP_CLOSE);
}

void rust_rdma_sock_set_error(void *sk, int error)
{
	WRITE_ONCE(((struct sock *)sk)->sk_err, -error);
	rust_rdma_sock_wake(sk, 0);
}

int rust_rdma_sock_error(void *sk)
{
	return sock_error(sk);
}

/* An empty @mask wakes every waiter. */
void rust_rdma_sock_wake(void *sock, u32 mask)
{
	struct sock *sk = sock;
	struct socket_wq *wq;

	atomic_inc(&rust_sk(sk)->events);
	guard(rcu)();
	wq = rcu_dereference(sk->sk_wq);
	if (skwq_has_sleeper(wq))
		wake_up_interruptible_sync_poll(&wq->wait, mask);
	sk_wake_async_rcu(sk, SOCK_WAKE_IO, mask & (__force u32)EPOLLOUT ? POLL_OUT : POLL_IN);
}

u32 rust_rdma_sock_events(void *sk)
{
	return atomic_read_acquire(&rust_sk(sk)->events);
}

/* Sleeps until the count of wake-ups is not @seen. The caller is in a call on the socket. */
int rust_rdma_sock_wait(void *sk, u32 seen, long *timeout)
{
	DEFINE_WAIT_FUNC(wait, woken_wake_function);

	if (!*timeout)
		return -EAGAIN;
	if (signal_pending(current))
		return sock_intr_errno(*timeout);
	add_wait_queue(sk_sleep(sk), &wait);
	/* Pairs with the barrier in skwq_has_sleeper(). */
	smp_mb();
	if (rust_rdma_sock_events(sk) == seen)
		*timeout = wait_woken(&wait, TASK_INTERRUPTIBLE, *timeout);
	remove_wait_queue(sk_sleep(sk), &wait);
	return 0;
}

/*
 * A task that waits for this CPU may be the one that brings the data, such as a worker of Soft-RoCE. Its
 * wake-up does not always set need_resched().
 */
static bool may_spin(struct sock *sk, unsigned long started)
{
	return sk_can_busy_loop(sk) && !sk_busy_loop_timeout(sk, started) && !need_resched() && single_task_running();
}

/* Kept apart, so that a socket without SO_BUSY_POLL saves no registers for it. */
static noinline int spin_and_wait(struct sock *sk, u32 seen, long *timeout)
{
	unsigned long started = busy_loop_current_time(), first_tick = jiffies;
	long limit = *timeout;

	while (*timeout && may_spin(sk, started)) {
		if (rust_rdma_sock_events(sk) != seen)
			return 0;
		cpu_relax();
		if (limit != MAX_SCHEDULE_TIMEOUT)
			*timeout = max(limit - (long)(jiffies - first_tick), 0L);
	}
	return rust_rdma_sock_wait(sk, seen, timeout);
}

/* As rust_rdma_sock_wait(), but first spins for the time of SO_BUSY_POLL. */
int rust_rdma_sock_busy_wait(void *sk, u32 seen, long *timeout)
{
	return sk_can_busy_loop(sk) ? spin_and_wait(sk, seen, timeout) : rust_rdma_sock_wait(sk, seen, timeout);
}
