// SPDX-License-Identifier: GPL-2.0
/*
 * Opens the two ends of a connection:
 *
 *	channel DEVICE DEVICE
 *	rds ADDRESS ADDRESS [OPTION=VALUE...]
 *	sockets|seqpacket|smc ADDRESS [OPTION=VALUE...]
 */

#include "driver.h"

#include <linux/rds.h>
#include <netinet/tcp.h>
#include <sched.h>

#define RDS_PORT	7472
#define IPPROTO_TANDEM	253
#define SMCPROTO_SMC	0

#define FOR_EACH(item, array) for (typeof(&array[0]) item = array; item < array + sizeof(array) / sizeof(*item); item++)

static const struct kind {
	const char *name;
	int family, type, protocol;
} kinds[] = {
	{ "rds", AF_RDS, SOCK_SEQPACKET, 0 },
	{ "sockets", AF_INET, SOCK_STREAM, IPPROTO_TANDEM },
	{ "seqpacket", AF_INET, SOCK_SEQPACKET, IPPROTO_TANDEM },
	{ "smc", AF_SMC, SOCK_STREAM, SMCPROTO_SMC },
};

static const struct option {
	const char *prefix;
	int level, name;
	bool is_for_client;
} options[] = {
	{ "sndbuf=", SOL_SOCKET, SO_SNDBUFFORCE },
	{ "rcvbuf=", SOL_SOCKET, SO_RCVBUFFORCE },
	{ "busy_poll=", SOL_SOCKET, SO_BUSY_POLL },
	{ "client_busy_poll=", SOL_SOCKET, SO_BUSY_POLL, true },
	{ "nodelay=", IPPROTO_TCP, TCP_NODELAY },
};

static const struct kind *chosen;
/* The words that set options, up to a null pointer. */
static char **settings = (char *[]){ NULL };
static int listener;
static struct sockaddr_in listener_address;

static const struct kind *find_kind(const char *name)
{
	FOR_EACH(kind, kinds)
		if (!strcmp(kind->name, name))
			return kind;
	errx(2, "no kind of socket is called %s", name);
}

static const struct option *find_option(const char *setting)
{
	FOR_EACH(option, options)
		if (!strncmp(setting, option->prefix, strlen(option->prefix)))
			return option;
	errx(2, "%s sets no option", setting);
}

static int open_socket(bool is_client)
{
	int fd = must(socket(chosen->family, chosen->type, chosen->protocol), chosen->name);

	for (char **setting = settings; *setting; setting++) {
		const struct option *option = find_option(*setting);
		int value = atoi(*setting + strlen(option->prefix));

		if (is_client || !option->is_for_client)
			must(setsockopt(fd, option->level, option->name, &value, sizeof(value)), *setting);
	}
	calls = chosen->type == SOCK_STREAM ? STREAM_CALLS : MESSAGE_CALLS;
	return fd;
}

static struct sockaddr_in ipv4_address(const char *text, uint16_t port)
{
	struct sockaddr_in address = { AF_INET, htons(port) };

	if (!inet_aton(text, &address.sin_addr))
		errx(1, "%s is not an IPv4 address", text);
	return address;
}

static int open_rds(const char *here, const char *there)
{
	struct sockaddr_in local = ipv4_address(here, RDS_PORT), remote = ipv4_address(there, RDS_PORT);
	int rds = open_socket(false), transport = RDS_TRANS_IB;

	must(setsockopt(rds, SOL_RDS, SO_RDS_TRANSPORT, &transport, sizeof(int)), "SO_RDS_TRANSPORT");
	must(bind(rds, (struct sockaddr *)&local, sizeof(local)), here);
	must(connect(rds, (struct sockaddr *)&remote, sizeof(remote)), there);
	lacks_sendmmsg = true;
	return rds;
}

void start_listening(const char *kind, const char *address)
{
	chosen = find_kind(kind);
	listener_address = ipv4_address(address, 0);
	listener = open_socket(false);
	must(bind(listener, (struct sockaddr *)&listener_address, sizeof(listener_address)), address);
	must(listen(listener, SOMAXCONN), "listen");
	must(getsockname(listener, (struct sockaddr *)&listener_address, &(socklen_t){ sizeof(listener_address) }),
	     "getsockname");
}

int connect_to_listener(void)
{
	int fd = open_socket(true);

	must(connect(fd, (struct sockaddr *)&listener_address, sizeof(listener_address)), "connect");
	return fd;
}

int accept_one(void)
{
	return must(accept(listener, NULL, NULL), "accept");
}

static void set_policy(int policy, int priority)
{
	must(sched_setscheduler(0, policy, &(struct sched_param){ priority }), "sched_setscheduler");
}

void open_ends(const char *kind, char **words, int ends[2])
{
	if (!strcmp(kind, "channel") && words[1]) {
		for (int i = 0; i < 2; i++)
			ends[i] = must(open(words[i], O_RDWR), words[i]);
	} else if (!strcmp(kind, "rds") && words[1]) {
		chosen = find_kind(kind);
		settings = words + 2;
		for (int i = 0; i < 2; i++)
			ends[i] = open_rds(words[i], words[!i]);
	} else {
		settings = words + 1;
		start_listening(kind, words[0]);
		/* SMC's client drops the server's CONFIRM LINK if the server's worker preempts it in the handshake. */
		set_policy(SCHED_FIFO, 1);
		ends[0] = connect_to_listener();
		set_policy(SCHED_OTHER, 0);
		ends[1] = accept_one();
	}
}
