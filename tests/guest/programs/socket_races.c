// SPDX-License-Identifier: GPL-2.0
/*
 * Runs in a guest: threads make random calls on the same few sockets, with good and bad arguments.
 *
 *	socket_races SEED IPV4 IPV6 PEER_IPV4 PEER_IPV6
 *
 * Any call may fail. At SIGTERM the threads must come out of their calls, and it prints how often each
 * call succeeded, as JSON. It is in C because Python's threads would take turns.
 */

#define _GNU_SOURCE
#include <arpa/inet.h>
#include <err.h>
#include <fcntl.h>
#include <linux/sockios.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <unistd.h>

#define PROTOCOL	253
#define THREADS		8
/* The shared descriptors. dup2() replaces a socket, so these numbers never stand for another file. */
#define FIRST_SLOT	100
#define SLOTS		16
/* The first slots mostly hold listeners, each on its own port. */
#define LISTENERS	4
#define FIRST_PORT	7000
#define BUFFER		(2 << 20)

#define COUNT(array)	(sizeof(array) / sizeof(*(array)))
#define PICK(...)	({ const long choices[] = { __VA_ARGS__ }; choices[below(COUNT(choices))]; })

static char **hosts;
/* A page without access follows the buffer. */
static char *buffer;
static int epoll, file;
static atomic_bool stopping;
static unsigned int first_seed;
/* Each thread sets its flag after each call. */
static atomic_bool has_moved[THREADS];

static __thread unsigned int seed;
static __thread int pipe_ends[2];
/* A thread stays with a socket for a few calls, so that threads meet there in its short life. */
static __thread int slot;

static long must(long result, const char *what)
{
	if (result < 0)
		err(1, "%s", what);
	return result;
}

static unsigned int below(unsigned int limit)
{
	return rand_r(&seed) % limit;
}

static bool rarely(void)
{
	return !below(16);
}

static int any_connection(void)
{
	return FIRST_SLOT + LISTENERS + below(SLOTS - LISTENERS);
}

/* Mostly `good`. Otherwise a pointer that faults at once, or after some bytes. */
static void *pointer(void *good)
{
	return rarely() ? (void *)PICK(0, -4096, (long)buffer + BUFFER - PICK(1, 3, 100, 5000)) : good;
}

static size_t size(void)
{
	return rarely() ? PICK(200000, 1 << 20, (1 << 20) + 1, 1L << 31, -1) : PICK(0, 1, 64, 64, 1000, 4096, 20000);
}

static socklen_t length(socklen_t good)
{
	return rarely() ? PICK(0, 1, 3, good - 1, good + 1, 128, 129, 1 << 20, -1) : good;
}

static int message_flags(void)
{
	if (rarely())
		return 1U << below(32);
	return PICK(0, MSG_DONTWAIT, MSG_DONTWAIT, MSG_DONTWAIT) | PICK(0, 0, 0, MSG_PEEK, MSG_WAITALL, MSG_TRUNC, MSG_MORE);
}

union address {
	struct sockaddr any;
	struct sockaddr_in v4;
	struct sockaddr_in6 v6;
	struct sockaddr_storage room;
};

/* Even listeners are on IPv4 and odd ones on IPv6. The last two are SOCK_SEQPACKET. */
static int open_socket(int listener, int flags)
{
	return socket(listener & 1 ? AF_INET6 : AF_INET, (listener & 2 ? SOCK_SEQPACKET : SOCK_STREAM) | flags, PROTOCOL);
}

enum host { OWN, PEER, WILDCARD };

static socklen_t make_address(union address *address, int listener, enum host host)
{
	*address = (union address){ .v4 = { listener & 1 ? AF_INET6 : AF_INET, htons(FIRST_PORT + listener) } };
	if (host != WILDCARD)
		inet_pton(address->any.sa_family, hosts[2 * host + (listener & 1)],
			  listener & 1 ? (void *)&address->v6.sin6_addr : &address->v4.sin_addr);
	return listener & 1 ? sizeof(address->v6) : sizeof(address->v4);
}

/* This closes the slot's old socket, under the calls of other threads. */
static long install(int fd, int target)
{
	if (fd < 0)
		return -1;
	dup2(fd, target);
	close(fd);
	return 0;
}

static long do_socket(void)
{
	return install(open_socket(below(LISTENERS), PICK(0, SOCK_NONBLOCK)), slot);
}

static long do_serve(void)
{
	int listener = below(LISTENERS), fd = FIRST_SLOT + listener, listens = 0;
	union address address;

	getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &listens, &(socklen_t){ sizeof(int) });
	if ((listens && !rarely()) || install(open_socket(listener, PICK(0, SOCK_NONBLOCK, SOCK_NONBLOCK)), fd))
		return -1;
	setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){ 1 }, sizeof(int));
	return bind(fd, &address.any, make_address(&address, listener, WILDCARD)) ?: listen(fd, PICK(0, 2, 8, 8));
}

static long do_open(void)
{
	int listener = below(LISTENERS);
	union address address;

	slot = any_connection();
	if (install(open_socket(listener, PICK(0, 0, SOCK_NONBLOCK)), slot))
		return -1;
	return connect(slot, &address.any, make_address(&address, listener, PICK(OWN, PEER, PEER)));
}

static long do_accept(void)
{
	int listener = rarely() ? slot : FIRST_SLOT + below(LISTENERS), flags = PICK(0, SOCK_NONBLOCK);
	socklen_t room = length(sizeof(union address));
	union address address;

	slot = any_connection();
	return install(accept4(listener, pointer(&address), pointer(&room), rarely() ? -1 : flags), slot);
}

static long do_bind(void)
{
	union address address;
	socklen_t good = make_address(&address, below(LISTENERS), PICK(OWN, PEER, WILDCARD));

	address.v4.sin_port = PICK(0, 0, htons(80), address.v4.sin_port);
	return bind(slot, pointer(&address), length(good));
}

static long do_connect(void)
{
	union address address;
	socklen_t good = make_address(&address, below(LISTENERS), PICK(OWN, PEER, WILDCARD));

	if (!below(4))
		address.any.sa_family = PICK(AF_UNSPEC, AF_UNSPEC, AF_UNIX, -1);
	return connect(slot, pointer(&address), length(good));
}

static long do_listen(void)
{
	return listen(slot, PICK(0, 1, 100, -1, 1 << 30));
}

static long do_shutdown(void)
{
	return shutdown(slot, PICK(SHUT_RD, SHUT_WR, SHUT_WR, SHUT_RDWR, 3, -1));
}

static long do_send(void)
{
	return send(slot, pointer(buffer), size(), message_flags());
}

static long do_recv(void)
{
	return recv(slot, pointer(buffer), size(), message_flags());
}

static long many_messages(bool sends)
{
	struct cmsghdr control = { length(sizeof(control)), PICK(SOL_SOCKET, SOL_IP, SOL_TCP), below(80) };
	struct mmsghdr messages[3] = {};
	struct iovec pieces[3];
	union address address;

	for (int i = 0; i < 3; i++) {
		struct msghdr *header = &messages[i].msg_hdr;

		pieces[i] = (struct iovec){ pointer(buffer), size() };
		header->msg_iov = pointer(pieces);
		header->msg_iovlen = rarely() ? 1025 : below(4);
		if (rarely()) {
			header->msg_namelen = length(make_address(&address, below(LISTENERS), PEER));
			header->msg_name = pointer(&address);
		}
		if (rarely()) {
			header->msg_control = pointer(&control);
			header->msg_controllen = sizeof(control);
		}
	}
	return sends ? sendmmsg(slot, messages, 3, message_flags()) : recvmmsg(slot, messages, 3, message_flags(), NULL);
}

static long do_sendmmsg(void)
{
	return many_messages(true);
}

static long do_recvmmsg(void)
{
	return many_messages(false);
}

static long do_sendfile(void)
{
	return sendfile(slot, file, &(off_t){ below(5000) }, size());
}

static long do_splice(void)
{
	int flags = PICK(0, SPLICE_F_NONBLOCK, SPLICE_F_MORE);

	if (below(2))
		return splice(slot, NULL, pipe_ends[1], NULL, size(), flags);
	return splice(pipe_ends[0], NULL, slot, NULL, size(), flags);
}

static long do_poll(void)
{
	struct pollfd fds[] = { { slot, POLLIN | POLLRDHUP }, { any_connection(), POLLOUT } };

	return poll(fds, below(2) + 1, below(10));
}

static long do_epoll(void)
{
	struct epoll_event events[4] = { { EPOLLIN | EPOLLOUT | PICK(0, EPOLLET, EPOLLONESHOT) } };

	epoll_ctl(epoll, PICK(EPOLL_CTL_ADD, EPOLL_CTL_ADD, EPOLL_CTL_MOD, EPOLL_CTL_DEL), slot, events);
	return epoll_wait(epoll, events, COUNT(events), 0);
}

static int level(void)
{
	return PICK(SOL_SOCKET, SOL_SOCKET, SOL_TCP, SOL_TCP, SOL_IP, SOL_IPV6, PROTOCOL, -1);
}

/* The options that change how a socket works. */
static long do_tune(void)
{
	int bytes = PICK(0, 1, 5000, 100000, 0x7fffffff, -1);

	switch (below(4)) {
	case 0:
		return setsockopt(slot, SOL_SOCKET, PICK(SO_SNDBUF, SO_RCVBUF, SO_RCVLOWAT), &bytes, sizeof(bytes));
	case 1:
		return setsockopt(slot, SOL_SOCKET, SO_LINGER, &(struct linger){ 1, below(2) }, sizeof(struct linger));
	case 2:
		return setsockopt(slot, SOL_SOCKET, PICK(SO_RCVTIMEO, SO_SNDTIMEO), &(struct timeval){ 0, below(20000) },
				  sizeof(struct timeval));
	default:
		return setsockopt(slot, SOL_TCP, TCP_USER_TIMEOUT, &(int){ PICK(0, 1, 100) }, sizeof(int));
	}
}

static long do_setsockopt(void)
{
	int value[64] = { PICK(0, 1, 1, 2, 1000, 0x7fffffff, -1), PICK(0, 1, -1) };

	return setsockopt(slot, level(), below(85), pointer(value), length(PICK(4, 4, 4, 8, 16)));
}

static long do_getsockopt(void)
{
	socklen_t room = length(PICK(4, 4, 16, 300));

	return getsockopt(slot, level(), below(85), pointer(buffer), pointer(&room));
}

static long do_ioctl(void)
{
	int value[64] = { below(2) };

	return ioctl(slot, PICK(FIONREAD, FIONBIO, FIOASYNC, SIOCOUTQ, SIOCOUTQNSD, SIOCATMARK, SIOCGSTAMP_OLD, 0),
		     pointer(value));
}

static long do_names(void)
{
	socklen_t room = length(sizeof(union address));
	union address address;

	return (below(2) ? getsockname : getpeername)(slot, (struct sockaddr *)pointer(&address), pointer(&room));
}

static long do_list(void)
{
	int table = open("/proc/net/tandem", O_RDONLY);
	long result = read(table, buffer, PICK(10, 200, 4096));

	while (read(table, buffer, 4096) > 0)
		;
	close(table);
	return result;
}

#define CALL(name, weight) { #name, do_##name, weight }

static struct {
	const char *name;
	long (*make)(void);
	unsigned int weight;
	atomic_long successes;
} calls[] = {
	CALL(socket, 2), CALL(serve, 4), CALL(open, 5), CALL(accept, 10), CALL(bind, 2),
	CALL(connect, 2), CALL(listen, 1), CALL(shutdown, 2), CALL(send, 16), CALL(recv, 16), CALL(sendmmsg, 5),
	CALL(recvmmsg, 5), CALL(sendfile, 3), CALL(splice, 5), CALL(poll, 3), CALL(epoll, 3), CALL(tune, 4),
	CALL(setsockopt, 5), CALL(getsockopt, 4), CALL(ioctl, 3), CALL(names, 2), CALL(list, 1),
};

static void *work(void *index)
{
	unsigned int total = 0;

	seed = first_seed + (long)index;
	must(pipe2(pipe_ends, O_NONBLOCK), "pipe2");
	for (size_t i = 0; i < COUNT(calls); i++)
		total += calls[i].weight;
	while (!stopping) {
		unsigned int left = below(total), i = 0;

		while (left >= calls[i].weight)
			left -= calls[i++].weight;
		if (!slot || !below(4))
			slot = rarely() ? FIRST_SLOT + below(LISTENERS) : any_connection();
		if (calls[i].make() >= 0)
			calls[i].successes++;
		has_moved[(long)index] = true;
	}
	return NULL;
}

static void on_signal(int number)
{
	if (number == SIGTERM)
		stopping = true;
}

int main(int argc, char **argv)
{
	struct sigaction interrupt = { .sa_handler = on_signal };
	pthread_t threads[THREADS];

	if (argc != 6)
		errx(2, "expected a seed and four addresses");
	first_seed = atoi(argv[1]) * THREADS;
	hosts = argv + 2;
	sigaction(SIGUSR1, &interrupt, NULL);
	sigaction(SIGTERM, &interrupt, NULL);
	signal(SIGPIPE, SIG_IGN);
	signal(SIGIO, SIG_IGN);

	buffer = mmap(NULL, BUFFER + getpagesize(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	must(mprotect(buffer + BUFFER, getpagesize(), PROT_NONE), "mapping the buffer");
	epoll = must(epoll_create1(0), "epoll_create1");
	file = must(memfd_create("zeros", 0), "memfd_create");
	must(ftruncate(file, 100000), "ftruncate");
	for (int i = 0; i < SLOTS; i++)
		install(must(open_socket(i % LISTENERS, 0), "socket"), FIRST_SLOT + i);

	for (long i = 0; i < THREADS; i++)
		if (pthread_create(&threads[i], NULL, work, (void *)i))
			errx(1, "a thread did not start");
	/* Signals end the calls that would block for ever. */
	while (!stopping) {
		for (int i = 0; i < THREADS; i++)
			if (!atomic_exchange(&has_moved[i], false))
				pthread_kill(threads[i], SIGUSR1);
		usleep(30000);
	}
	for (int i = 0; i < THREADS; i++)
		while (pthread_tryjoin_np(threads[i], NULL)) {
			pthread_kill(threads[i], SIGUSR1);
			usleep(20000);
		}

	for (size_t i = 0; i < COUNT(calls); i++)
		printf("%s\"%s\": %ld", i ? ", " : "{", calls[i].name, calls[i].successes);
	puts("}");
	return 0;
}
