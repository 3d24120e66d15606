// SPDX-License-Identifier: GPL-2.0
/*
 * Runs in the benchmark's guest. Each command does its work between the marks of marks.h, and prints
 * the nanoseconds that it took, as JSON.
 *
 *	arm
 *	load MODULE PARAMETERS
 *	check ENDPOINT
 *	channel|rds ping|stream SIZE COUNT ONE_END OTHER_END
 *	sockets ping|stream|open SIZE COUNT ADDRESS
 *	disk DEVICE read|write SIZE DEPTH COUNT
 *	hold idle|stopped COUNT ADDRESS
 *	watch SECONDARIES MESSAGES PRIMARY...
 */

#define _GNU_SOURCE
#include <arpa/inet.h>
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <linux/aio_abi.h>
#include <linux/rds.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "marks.h"
#include "pattern.h"

#define TEXT(...)	#__VA_ARGS__
#define MARK(bytes)	asm volatile(".byte " TEXT(bytes) ::: "memory")

#define MAX_SIZE	(1 << 20)
#define RDS_PORT	7472
#define RDS_BUFFER	(4 << 20)
#define IPPROTO_TANDEM	253
#define WARM_UP		50
#define MAX_DEPTH	32
#define DISK_SIZE	(16 << 20)

static long must(long result, const char *what)
{
	if (result < 0)
		err(1, "%s", what);
	return result;
}

static uint64_t now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec * 1000000000ULL + time.tv_nsec;
}

static uint64_t started, elapsed;

static void start(void)
{
	started = now();
	MARK(START_MARK);
}

static void stop(void)
{
	MARK(STOP_MARK);
	elapsed = now() - started;
}

static void load(const char *path, const char *parameters)
{
	int module = must(open(path, O_RDONLY), path);

	start();
	must(syscall(SYS_finit_module, module, parameters, 0), path);
	stop();
}

static int open_attribute(const char *endpoint, const char *name, int mode)
{
	char path[256];

	snprintf(path, sizeof(path), "/sys/class/tandem/%s/%s", endpoint, name);
	return must(open(path, mode), path);
}

static const char *text_of(int attribute)
{
	static char text[64];

	text[must(pread(attribute, text, sizeof(text) - 1, 0), "reading sysfs")] = '\0';
	return text;
}

static void wait_while(int attribute, const char *text)
{
	while (!strcmp(text_of(attribute), text))
		must(poll(&(struct pollfd){ attribute, POLLPRI }, 1, -1), "poll");
}

static void set_run(const char *endpoint, const char *value)
{
	int run = open_attribute(endpoint, "run", O_WRONLY);

	must(write(run, value, 1), "writing to run");
	close(run);
}

static void expect_pass(const char *endpoint)
{
	int result = open_attribute(endpoint, "result", O_RDONLY);

	wait_while(result, "running\n");
	if (strcmp(text_of(result), "pass\n"))
		errx(1, "the check of %s failed", endpoint);
	close(result);
}

static void check(const char *endpoint)
{
	start();
	set_run(endpoint, "1");
	expect_pass(endpoint);
	stop();
}

/* Free pages, with those that wait in the per-CPU lists. */
static long free_kib(void)
{
	FILE *zones = fopen("/proc/zoneinfo", "r");
	long pages, sum = 0;
	char line[256];

	if (!zones)
		err(1, "/proc/zoneinfo");
	while (fgets(line, sizeof(line), zones))
		if (sscanf(line, " pages free %ld", &pages) == 1 || sscanf(line, " count: %ld", &pages) == 1)
			sum += pages;
	fclose(zones);
	return sum * (getpagesize() / 1024);
}

static uint64_t sum_of(const int *counters)
{
	uint64_t sum = 0;

	while (*counters)
		sum += strtoull(text_of(*counters++), NULL, 10);
	return sum;
}

/* The messages that each endpoint whose name matches has received. The list ends with 0. */
static int *open_counters(const char *secondaries)
{
	char pattern[256];
	glob_t found = {};
	int *counters;

	snprintf(pattern, sizeof(pattern), "/sys/class/tandem/%s/stats/rx_messages", secondaries);
	glob(pattern, 0, NULL, &found);
	counters = calloc(found.gl_pathc + 1, sizeof(int));
	for (size_t i = 0; i < found.gl_pathc; i++)
		counters[i] = must(open(found.gl_pathv[i], O_RDONLY), found.gl_pathv[i]);
	return counters;
}

/* Sleeps until the counters add up to `goal`, looking a few times only. */
static uint64_t wait_for_count(const int *counters, uint64_t goal)
{
	uint64_t count;

	while ((count = sum_of(counters)) < goal)
		usleep(1000 + 20 * (goal - count));
	return count;
}

static int connections_of(const char *secondary)
{
	char pattern[256];
	glob_t found = {};
	int count;

	snprintf(pattern, sizeof(pattern), "/sys/class/tandem/%s/connections/*", secondary);
	glob(pattern, GLOB_NOSORT, NULL, &found);
	count = found.gl_pathc;
	globfree(&found);
	return count;
}

/*
 * Starts endless checks, and once all are connected measures about `messages` messages. It also gives
 * the memory that the connections hold after a ninth as many, and at the end.
 */
static void watch(const char *secondary, uint64_t messages, char **primaries, int count)
{
	int *counter = open_counters(secondary);
	long idle = free_kib(), early;
	uint64_t first, last;

	must(mlockall(MCL_CURRENT), "mlockall");
	/* The checks never let the CPU go. */
	must(sched_setscheduler(0, SCHED_FIFO, &(struct sched_param){ 1 }), "sched_setscheduler");
	for (char **primary = primaries; *primary; primary++)
		set_run(*primary, "1");
	for (char **primary = primaries; *primary; primary++) {
		int state = open_attribute(*primary, "state", O_RDONLY);

		wait_while(state, "closed\n");
		wait_while(state, "connecting\n");
		if (strcmp(text_of(state), "connected\n"))
			errx(1, "%s did not connect", *primary);
		close(state);
	}
	/* The secondary counts only the connections that it lists. */
	while (connections_of(secondary) < count)
		usleep(10000);
	wait_for_count(counter, wait_for_count(counter, 0) + messages / 9);
	early = idle - free_kib();

	start();
	first = wait_for_count(counter, 0);
	last = wait_for_count(counter, first + messages);
	stop();
	printf("\"messages\": %lu, \"early_kib\": %ld, \"late_kib\": %ld, ", last - first, early,
	       idle - free_kib());

	for (char **primary = primaries; *primary; primary++)
		set_run(*primary, "0");
	for (char **primary = primaries; *primary; primary++)
		expect_pass(*primary);
}

static int open_channel(const char *here)
{
	return must(open(here, O_RDWR), here);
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
	int rds = must(socket(AF_RDS, SOCK_SEQPACKET, 0), "an RDS socket");
	int transport = RDS_TRANS_IB, buffer = RDS_BUFFER;

	must(setsockopt(rds, SOL_RDS, SO_RDS_TRANSPORT, &transport, sizeof(int)), "SO_RDS_TRANSPORT");
	must(setsockopt(rds, SOL_SOCKET, SO_SNDBUFFORCE, &buffer, sizeof(int)), "SO_SNDBUFFORCE");
	must(setsockopt(rds, SOL_SOCKET, SO_RCVBUFFORCE, &buffer, sizeof(int)), "SO_RCVBUFFORCE");
	must(bind(rds, (struct sockaddr *)&local, sizeof(local)), here);
	must(connect(rds, (struct sockaddr *)&remote, sizeof(remote)), there);
	return rds;
}

static _Alignas(4096) char message[MAX_SIZE];
/* RDS refuses write(). */
static bool use_socket_calls;
/* A stream socket does not keep messages apart. */
static bool is_byte_stream;

static void put(int fd, uint32_t size, uint64_t number)
{
	generate(message, size, number);
	if (must(use_socket_calls ? send(fd, message, size, 0) : write(fd, message, size), "sending") != size)
		errx(1, "message %lu was cut short", number);
}

static void get(int fd, uint32_t size, uint64_t number)
{
	long len = is_byte_stream ? recv(fd, message, size, MSG_WAITALL) :
		   use_socket_calls ? recv(fd, message, MAX_SIZE, 0) : read(fd, message, MAX_SIZE);

	if (must(len, "receiving") != size || !verify(message, size, number))
		errx(1, "message %lu is wrong", number);
}

/* A stream ends when one byte has come back. */
static void talk(int fd, bool leads, bool echoes, uint32_t size, uint64_t count)
{
	void (*there)(int, uint32_t, uint64_t) = leads ? put : get, (*back)(int, uint32_t, uint64_t) = leads ? get : put;

	for (uint64_t number = 0; number < count; number++) {
		there(fd, size, number);
		if (echoes)
			back(fd, size, number);
	}
	if (!echoes)
		back(fd, 1, count);
}

static int listener;
static struct sockaddr_in listener_address;

static int open_socket(void)
{
	return must(socket(AF_INET, SOCK_STREAM, IPPROTO_TANDEM), "a Tandem socket");
}

static void start_listening(const char *address)
{
	listener_address = ipv4_address(address, 0);
	listener = open_socket();
	must(bind(listener, (struct sockaddr *)&listener_address, sizeof(listener_address)), address);
	must(listen(listener, SOMAXCONN), "listen");
	must(getsockname(listener, (struct sockaddr *)&listener_address, &(socklen_t){ sizeof(listener_address) }),
	     "getsockname");
	use_socket_calls = is_byte_stream = true;
}

static int connect_to_listener(void)
{
	int fd = open_socket();

	must(connect(fd, (struct sockaddr *)&listener_address, sizeof(listener_address)), "connect");
	return fd;
}

static int accept_one(void)
{
	return must(accept(listener, NULL, NULL), "accept");
}

/* The server closes each connection when it has read its end. Then one byte goes back over `fd`. */
static void open_and_close(int fd, bool leads, uint64_t count)
{
	for (uint64_t number = 0; number < count; number++) {
		int end = leads ? connect_to_listener() : accept_one();

		if (!leads && must(recv(end, message, 1, 0), "receiving"))
			errx(1, "connection %lu carried data", number);
		close(end);
	}
	(leads ? get : put)(fd, 1, count);
}

/* Sends until the socket has had no room for 100 ms. */
static void fill(int fd)
{
	while (must(poll(&(struct pollfd){ fd, POLLOUT }, 1, 100), "poll"))
		while (send(fd, message, MAX_SIZE, MSG_DONTWAIT) > 0)
			;
	if (errno != EAGAIN)
		err(1, "sending");
}

/*
 * Opens connections, prints the memory that their two ends take, and keeps them until it is killed. An
 * idle one has carried 64 bytes each way. A stopped one has full buffers, because nobody reads it.
 */
static void hold(bool stopped, long count, const char *address)
{
	struct rlimit files = { 2 * count + 100, 2 * count + 100 };
	long before = 0;

	must(setrlimit(RLIMIT_NOFILE, &files), "setrlimit");
	start_listening(address);
	/* Connection 0 only makes the channel. */
	for (long number = 0; number <= count; number++) {
		int client = connect_to_listener(), server = accept_one();

		put(client, 64, number);
		get(server, 64, number);
		put(server, 64, number);
		get(client, 64, number);
		if (!number)
			before = free_kib();
		else if (stopped)
			fill(client);
	}
	printf("\"kib\": %ld}\n", before - free_kib());
	fflush(stdout);
	pause();
}

static void child_ended(int signal, siginfo_t *child, void *context)
{
	if (child->si_status)
		_exit(1);
}

static void work(int fd, bool leads, const char *mode, uint32_t size, uint64_t count)
{
	if (!strcmp(mode, "open"))
		open_and_close(fd, leads, count);
	else
		talk(fd, leads, !strcmp(mode, "ping"), size, count);
}

/* Two processes, which do the same whatever the two ends are. */
static void exchange(int one_end, int other_end, char **words)
{
	struct sigaction on_end = { .sa_sigaction = child_ended, .sa_flags = SA_SIGINFO | SA_RESTART };
	uint64_t size = strtoull(words[1], NULL, 10), count = strtoull(words[2], NULL, 10);
	int ends[] = { one_end, other_end }, fd;
	const char *mode = words[0];
	bool leads;

	if ((strcmp(mode, "ping") && strcmp(mode, "stream") && strcmp(mode, "open")) || !size || size > MAX_SIZE)
		errx(2, "expected ping, stream or open, and a size of 1 to %d", MAX_SIZE);
	sigaction(SIGCHLD, &on_end, NULL);
	leads = must(fork(), "fork");
	fd = ends[!leads];
	close(ends[leads]);
	if (!leads)
		prctl(PR_SET_PDEATHSIG, SIGKILL);

	/* This connects, and faults the pages in. */
	work(fd, leads, mode, size, WARM_UP);
	if (leads)
		start();
	work(fd, leads, mode, size, count);
	if (leads)
		stop();
	/* So that the child's exit is not counted. */
	talk(fd, leads, true, 1, 1);
	if (!leads)
		_exit(0);
	wait(NULL);
}

static void over_channel(char **words)
{
	int first = open_channel(words[3]);

	exchange(first, open_channel(words[4]), words);
}

static void over_rds(char **words)
{
	int first = open_rds(words[3], words[4]);

	use_socket_calls = true;
	exchange(first, open_rds(words[4], words[3]), words);
}

static void over_sockets(char **words)
{
	int client;

	start_listening(words[3]);
	client = connect_to_listener();
	exchange(client, accept_one(), words);
}

/* Keeps `depth` direct I/Os in flight, all over the disk, until `count` have ended. */
static void keep_busy(aio_context_t context, struct iocb model, int depth, long count)
{
	struct iocb blocks[MAX_DEPTH], *idle[MAX_DEPTH];
	struct io_event events[MAX_DEPTH];
	long submitted = 0, ended = 0, room = depth;

	for (int i = 0; i < depth; i++)
		idle[i] = &blocks[i];
	while (ended < count) {
		long batch = 0;

		for (; batch < room && submitted < count; batch++, submitted++) {
			*idle[batch] = model;
			idle[batch]->aio_buf += model.aio_nbytes * (idle[batch] - blocks);
			idle[batch]->aio_offset = model.aio_nbytes * (submitted * 37 % (DISK_SIZE / model.aio_nbytes));
		}
		if (batch && syscall(SYS_io_submit, context, batch, idle) != batch)
			err(1, "io_submit");
		room = must(syscall(SYS_io_getevents, context, 1, depth, events, NULL), "io_getevents");
		for (int i = 0; i < room; i++, ended++) {
			if (events[i].res != (long)model.aio_nbytes)
				errx(1, "an I/O ended with %lld", events[i].res);
			idle[i] = (struct iocb *)events[i].obj;
		}
	}
}

static void on_disk(char **words)
{
	int size = atoi(words[2]), depth = atoi(words[3]);
	struct iocb model = {
		.aio_fildes = must(open(words[0], O_RDWR | O_DIRECT), words[0]),
		.aio_lio_opcode = strcmp(words[1], "write") ? IOCB_CMD_PREAD : IOCB_CMD_PWRITE,
		.aio_buf = (uintptr_t)aligned_alloc(4096, (size_t)size * depth),
		.aio_nbytes = size,
	};
	aio_context_t context = 0;

	if (depth > MAX_DEPTH || !model.aio_buf)
		errx(2, "the depth is too large");
	memset((void *)model.aio_buf, 0x5a, (size_t)size * depth);
	must(syscall(SYS_io_setup, MAX_DEPTH, &context), "io_setup");
	keep_busy(context, model, depth, 2 * depth);
	start();
	keep_busy(context, model, depth, atol(words[4]));
	stop();
}

int main(int argc, char **argv)
{
	const char *command = argc > 1 ? argv[1] : "";

	setvbuf(stdout, NULL, _IOFBF, 0);
	printf("{");
	if (!strcmp(command, "arm"))
		MARK(ARM_MARK);
	else if (!strcmp(command, "load") && argc == 4)
		load(argv[2], argv[3]);
	else if (!strcmp(command, "check") && argc == 3)
		check(argv[2]);
	else if (!strcmp(command, "channel") && argc == 7)
		over_channel(argv + 2);
	else if (!strcmp(command, "rds") && argc == 7)
		over_rds(argv + 2);
	else if (!strcmp(command, "sockets") && argc == 6)
		over_sockets(argv + 2);
	else if (!strcmp(command, "disk") && argc == 7)
		on_disk(argv + 2);
	else if (!strcmp(command, "hold") && argc == 5)
		hold(!strcmp(argv[2], "stopped"), atol(argv[3]), argv[4]);
	else if (!strcmp(command, "watch") && argc > 4)
		watch(argv[2], strtoull(argv[3], NULL, 10), argv + 4, argc - 4);
	else
		errx(2, "unknown command; tests/bench/driver.c lists them");
	printf("\"ns\": %lu}\n", elapsed);
	return 0;
}
