// SPDX-License-Identifier: GPL-2.0
/*
 * The library that `tandem run` preloads. It gives a program Tandem's sockets when it asks for TCP's.
 *
 * It includes no header and links to no library. So one build loads under glibc and under musl, and a
 * compiler that can build the modules can build this too.
 */

#if defined(__alpha__) || defined(__hppa__) || defined(__mips__) || defined(__sparc__)
#error "this architecture has other numbers for the socket types or options"
#endif

enum { AF_INET = 2, AF_INET6 = 10 };
enum { SOCK_STREAM = 1, SOCK_TYPE_MASK = 0xf };
enum { IPPROTO_TCP = 6, IPPROTO_TANDEM = 253, IPPROTO_MPTCP = 262 };
enum { SOL_SOCKET = 1 };
enum { SO_TYPE = 3, SO_PROTOCOL = 38, SO_DOMAIN = 39 };

#define RTLD_NEXT ((void *)-1L)

typedef unsigned int socklen_t;

void *dlsym(void *handle, const char *name);
int socket(int domain, int type, int protocol);
int getsockopt(int fd, int level, int name, void *value, socklen_t *length);

static typeof(socket) *_Atomic next_socket;
static typeof(getsockopt) *_Atomic next_getsockopt;

/*
 * Runs at load time, because a signal handler may call socket() but not dlsym(). Another library's
 * constructor can come earlier still, so the wrappers call this too.
 */
__attribute__((constructor)) static void find_next(void)
{
	if (!next_socket)
		next_socket = dlsym(RTLD_NEXT, "socket");
	if (!next_getsockopt)
		next_getsockopt = dlsym(RTLD_NEXT, "getsockopt");
}

static _Bool is_ip_stream(int domain, int type)
{
	return (domain == AF_INET || domain == AF_INET6) && (type & SOCK_TYPE_MASK) == SOCK_STREAM;
}

/* An error goes to the program as it is: there is no second try with TCP. */
int socket(int domain, int type, int protocol)
{
	/* MPTCP is replaced too, since it is TCP on the wire. */
	_Bool is_tcp = protocol == 0 || protocol == IPPROTO_TCP || protocol == IPPROTO_MPTCP;

	find_next();
	return next_socket(domain, type, is_tcp && is_ip_stream(domain, type) ? IPPROTO_TANDEM : protocol);
}

/* The value of an integer option of SOL_SOCKET, or -1. */
static int option(int fd, int name)
{
	int value;
	socklen_t length = sizeof(value);

	return next_getsockopt(fd, SOL_SOCKET, name, &value, &length) ? -1 : value;
}

/* A program that is handed a socket may ask for its protocol, and refuse anything but TCP. */
int getsockopt(int fd, int level, int name, void *value, socklen_t *length)
{
	const int tcp = IPPROTO_TCP;
	int result;

	find_next();
	result = next_getsockopt(fd, level, name, value, length);
	if (result || level != SOL_SOCKET || name != SO_PROTOCOL)
		return result;
	if (option(fd, SO_PROTOCOL) != IPPROTO_TANDEM || !is_ip_stream(option(fd, SO_DOMAIN), option(fd, SO_TYPE)))
		return 0;

	/* The caller's buffer may be short or unaligned. */
	for (socklen_t i = 0; i < *length && i < sizeof(tcp); i++)
		((char *)value)[i] = ((const char *)&tcp)[i];
	return 0;
}
