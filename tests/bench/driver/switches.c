// SPDX-License-Identifier: GPL-2.0
/* Counts context switches, as /proc gives them. */

#include "driver.h"

/* Adds up the numbers that follow `label` in a file. */
static long sum_after(const char *label, const char *path)
{
	FILE *file = fopen(path, "r");
	char line[256], *found;
	long sum = 0;

	if (!file)
		err(1, "%s", path);
	while (fgets(line, sizeof(line), file))
		if ((found = strstr(line, label)))
			sum += atol(found + strlen(label));
	fclose(file);
	return sum;
}

/* A process has a line for its sleeps, and one for its preemptions. */
static long switches_of(pid_t process)
{
	char path[64];

	snprintf(path, sizeof(path), "/proc/%d/status", process);
	return sum_after("ctxt_switches:", path);
}

struct switches count_switches(pid_t other)
{
	return (struct switches){ switches_of(getpid()), switches_of(other), sum_after("ctxt ", "/proc/stat") };
}
