/* SPDX-License-Identifier: GPL-2.0 */

#define _GNU_SOURCE
#include <arpa/inet.h>
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#define MAX_SIZE	(1 << 20)

static inline long must(long result, const char *what)
{
	if (result < 0)
		err(1, "%s", what);
	return result;
}

/* main.c */
void start(void);
void stop(void);
long free_kib(void);

/* checks.c */
void check(const char *endpoint);
void watch(const char *secondary, uint64_t messages, char **primaries, int count);

/* disk.c */
void on_disk(char **words);

/* ends.c */
void open_ends(const char *kind, char **words, int ends[2]);
void start_listening(const char *kind, const char *address);
int connect_to_listener(void);
int accept_one(void);

/* exchange.c */
void exchange(char **words, bool is_pinned);

/* hold.c */
void hold(bool stopped, long count, const char *address);

/* messages.c */
extern enum calls {
	FILE_CALLS,
	/* RDS refuses write(). */
	MESSAGE_CALLS,
	/* A stream socket does not keep messages apart. */
	STREAM_CALLS,
} calls;
/* RDS refuses MSG_BATCH, which sendmmsg() sets for every message but the last. */
extern bool lacks_sendmmsg;
extern char message[MAX_SIZE];
void put(int fd, uint32_t size, uint64_t number);
void get(int fd, uint32_t size, uint64_t number);
void talk(int fd, bool leads, bool echoes, uint32_t size, uint64_t count);
void talk_in_batches(int fd, bool leads, uint32_t size, uint64_t count);

/* smc.c */
void allow_smc(void);

/* switches.c */
struct switches {
	long own, other, guest;
};
struct switches count_switches(pid_t other);
