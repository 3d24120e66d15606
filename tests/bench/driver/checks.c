// SPDX-License-Identifier: GPL-2.0
/* Runs ib_tandem's checks through sysfs. */

#include "driver.h"

#include <glob.h>
#include <sched.h>
#include <sys/mman.h>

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

void check(const char *endpoint)
{
	start();
	set_run(endpoint, "1");
	expect_pass(endpoint);
	stop();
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
void watch(const char *secondary, uint64_t messages, char **primaries, int count)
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
