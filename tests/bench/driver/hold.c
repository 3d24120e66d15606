// SPDX-License-Identifier: GPL-2.0
/* Connections that stay open beside the one that is measured. */

#include "driver.h"

#include <sys/resource.h>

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
void hold(bool stopped, long count, const char *address)
{
	struct rlimit files = { 2 * count + 100, 2 * count + 100 };
	long before = 0;

	must(setrlimit(RLIMIT_NOFILE, &files), "setrlimit");
	start_listening("sockets", address);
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
