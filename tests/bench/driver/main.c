// SPDX-License-Identifier: GPL-2.0
/*
 * Runs in the benchmark's guest. Each command does its work between the marks of marks.h, and prints
 * the nanoseconds that it took, as JSON.
 *
 *	arm
 *	load MODULE PARAMETERS
 *	check ENDPOINT
 *	exchange ping|stream|mmsg|open SIZE COUNT ENDS...	(ends.c lists the ENDS)
 *	pinned ...	(the same, with the client on CPU 0 and the server on CPU 1)
 *	disk DEVICE read|write SIZE DEPTH COUNT
 *	hold idle|stopped COUNT ADDRESS
 *	smc
 *	watch SECONDARIES MESSAGES PRIMARY...
 */

#include "driver.h"

#include <time.h>

#include "../marks.h"

#define TEXT(...)	#__VA_ARGS__
#define MARK(bytes)	asm volatile(".byte " TEXT(bytes) ::: "memory")

static uint64_t now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec * 1000000000ULL + time.tv_nsec;
}

static uint64_t started, elapsed;

void start(void)
{
	started = now();
	MARK(START_MARK);
}

void stop(void)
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

/* Free pages, with those that wait in the per-CPU lists. */
long free_kib(void)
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
	else if (!strcmp(command, "exchange") && argc > 6)
		exchange(argv + 2, false);
	else if (!strcmp(command, "pinned") && argc > 6)
		exchange(argv + 2, true);
	else if (!strcmp(command, "disk") && argc == 7)
		on_disk(argv + 2);
	else if (!strcmp(command, "hold") && argc == 5)
		hold(!strcmp(argv[2], "stopped"), atol(argv[3]), argv[4]);
	else if (!strcmp(command, "smc"))
		allow_smc();
	else if (!strcmp(command, "watch") && argc > 4)
		watch(argv[2], strtoull(argv[3], NULL, 10), argv + 4, argc - 4);
	else
		errx(2, "unknown command; tests/bench/driver/main.c lists them");
	printf("\"ns\": %lu}\n", elapsed);
	return 0;
}
