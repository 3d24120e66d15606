// SPDX-License-Identifier: GPL-2.0
/*
 * Holds up the next accept on Soft-iWARP just after its MPA reply has left, until the peer's first
 * command is in the socket. A preempted thread does the same by chance.
 */
#include <linux/kprobes.h>
#include <linux/module.h>
#include <net/tcp.h>

#define REPLY_KEY "MPA ID Rep Frame"
#define COMMAND_SIZE 64

static atomic_t is_used;

/* kernel_sendmsg()'s first argument is the socket, and its third the data. */
static int before_send(struct kretprobe_instance *call, struct pt_regs *regs)
{
	const struct kvec *data = (void *)regs_get_kernel_argument(regs, 2);

	if (data->iov_len < strlen(REPLY_KEY) || memcmp(data->iov_base, REPLY_KEY, strlen(REPLY_KEY)))
		return 1;
	*(struct socket **)call->data = (void *)regs_get_kernel_argument(regs, 0);
	return atomic_xchg(&is_used, 1);
}

static int after_send(struct kretprobe_instance *call, struct pt_regs *regs)
{
	const struct tcp_sock *tcp = tcp_sk((*(struct socket **)call->data)->sk);
	ktime_t end = ktime_add_ms(ktime_get(), 5000);
	u32 unread;

	do
		unread = READ_ONCE(tcp->rcv_nxt) - READ_ONCE(tcp->copied_seq);
	while (unread < COMMAND_SIZE && ktime_before(ktime_get(), end));
	pr_info("late_accept: %u bytes came early\n", unread);
	return 0;
}

static struct kretprobe probe = {
	.kp.symbol_name = "kernel_sendmsg",
	.entry_handler = before_send,
	.handler = after_send,
	.data_size = sizeof(struct socket *),
};

module_driver(probe, register_kretprobe, unregister_kretprobe);

MODULE_DESCRIPTION("Delays an accept on Soft-iWARP");
MODULE_LICENSE("GPL");
