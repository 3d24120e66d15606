// SPDX-License-Identifier: GPL-2.0
/* Generates and sends messages, and receives and verifies them, in the same way for every peer. */

#include "driver.h"

#include "../pattern.h"

#define BATCH	64
#define SLOT	(MAX_SIZE / BATCH)

enum calls calls;
bool lacks_sendmmsg;
_Alignas(4096) char message[MAX_SIZE];

void put(int fd, uint32_t size, uint64_t number)
{
	long sent;

	generate(message, size, number);
	sent = must(calls == FILE_CALLS ? write(fd, message, size) : send(fd, message, size, 0), "sending");
	/* SMC returns early when its buffer is full. */
	while (sent != size) {
		if (calls != STREAM_CALLS)
			errx(1, "message %lu was cut short", number);
		sent += must(send(fd, message + sent, size - sent, 0), "sending");
	}
}

void get(int fd, uint32_t size, uint64_t number)
{
	long len = calls == STREAM_CALLS ? recv(fd, message, size, MSG_WAITALL) :
		   calls == MESSAGE_CALLS ? recv(fd, message, MAX_SIZE, 0) : read(fd, message, MAX_SIZE);

	if (must(len, "receiving") != size || !verify(message, size, number))
		errx(1, "message %lu is wrong", number);
}

/* A stream ends when one byte has come back. */
void talk(int fd, bool leads, bool echoes, uint32_t size, uint64_t count)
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

static int put_batch(int fd, struct mmsghdr *headers, int count, uint32_t size, uint64_t first)
{
	if (lacks_sendmmsg) {
		for (int i = 0; i < count; i++)
			put(fd, size, first + i);
		return count;
	}
	for (int i = 0; i < count; i++)
		generate(message + i * SLOT, size, first + i);
	return must(sendmmsg(fd, headers, count, 0), "sendmmsg");
}

static int get_batch(int fd, struct mmsghdr *headers, int count, uint32_t size, uint64_t first)
{
	count = must(recvmmsg(fd, headers, count, 0, NULL), "recvmmsg");
	for (int i = 0; i < count; i++)
		if (headers[i].msg_len != size || !verify(message + i * SLOT, size, first + i))
			errx(1, "message %lu is wrong", first + i);
	return count;
}

/* A stream in which each call carries BATCH messages. */
void talk_in_batches(int fd, bool leads, uint32_t size, uint64_t count)
{
	struct mmsghdr headers[BATCH] = {};
	struct iovec slots[BATCH];

	if (size > SLOT)
		errx(2, "a message in a batch has at most %d bytes", SLOT);
	for (int i = 0; i < BATCH; i++) {
		slots[i] = (struct iovec){ message + i * SLOT, leads ? size : SLOT };
		headers[i].msg_hdr = (struct msghdr){ .msg_iov = &slots[i], .msg_iovlen = 1 };
	}
	for (uint64_t done = 0; done < count;)
		done += (leads ? put_batch : get_batch)(fd, headers, count - done < BATCH ? count - done : BATCH, size, done);
	(leads ? get : put)(fd, 1, count);
}
