// SPDX-License-Identifier: GPL-2.0
/* Preloaded in place of the module. A socket of protocol 253 is a Unix socket, or fails with FAKE_ERRNO. */

#include <errno.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

int socket(int domain, int type, int protocol)
{
	const char *failure = getenv("FAKE_ERRNO");

	if (protocol != 253)
		return syscall(SYS_socket, domain, type, protocol);
	if (!failure)
		return syscall(SYS_socket, AF_UNIX, type, 0);
	errno = atoi(failure);
	return -1;
}
