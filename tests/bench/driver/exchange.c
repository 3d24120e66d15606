// SPDX-License-Identifier: GPL-2.0
/* Two processes at the ends of one connection. */

#include "driver.h"

#include <sched.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#define WARM_UP	50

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

static void child_ended(int signal, siginfo_t *child, void *context)
{
	if (child->si_status)
		_exit(1);
}

static void work(int fd, bool leads, const char *mode, uint32_t size, uint64_t count)
{
	if (!strcmp(mode, "open"))
		open_and_close(fd, leads, count);
	else if (!strcmp(mode, "mmsg"))
		talk_in_batches(fd, leads, size, count);
	else if (!strcmp(mode, "ping") || !strcmp(mode, "stream"))
		talk(fd, leads, !strcmp(mode, "ping"), size, count);
	else
		errx(2, "expected ping, stream, mmsg or open");
}

static void measure(int fd, pid_t other, const char *mode, uint32_t size, uint64_t count)
{
	struct switches before = count_switches(other), after;

	start();
	work(fd, true, mode, size, count);
	stop();
	after = count_switches(other);
	printf("\"client_switches\": %ld, \"server_switches\": %ld, \"guest_switches\": %ld, ",
	       after.own - before.own, after.other - before.other, after.guest - before.guest);
}

static void pin(int cpu)
{
	cpu_set_t set = {};

	CPU_SET(cpu, &set);
	must(sched_setaffinity(0, sizeof(set), &set), "sched_setaffinity");
}

/* Two processes, which do the same whatever the two ends are. */
void exchange(char **words, bool is_pinned)
{
	struct sigaction on_end = { .sa_sigaction = child_ended, .sa_flags = SA_SIGINFO | SA_RESTART };
	uint64_t size = strtoull(words[1], NULL, 10), count = strtoull(words[2], NULL, 10);
	int ends[2], fd;
	const char *mode = words[0];
	pid_t child;
	bool leads;

	if (!size || size > MAX_SIZE)
		errx(2, "expected a size of 1 to %d", MAX_SIZE);
	open_ends(words[3], words + 4, ends);
	sigaction(SIGCHLD, &on_end, NULL);
	child = must(fork(), "fork");
	leads = child;
	fd = ends[!leads];
	close(ends[leads]);
	if (!leads)
		prctl(PR_SET_PDEATHSIG, SIGKILL);
	if (is_pinned)
		pin(!leads);

	/* This connects, and faults the pages in. */
	work(fd, leads, mode, size, WARM_UP);
	if (leads)
		measure(fd, child, mode, size, count);
	else
		work(fd, leads, mode, size, count);
	/* So that the child's exit is not counted. It sends nothing more: SMC drops unsent data at an exit. */
	(leads ? put : get)(fd, 1, 0);
	if (!leads)
		_exit(0);
	wait(NULL);
}
