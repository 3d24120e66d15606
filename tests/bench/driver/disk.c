// SPDX-License-Identifier: GPL-2.0
/* Direct I/O on a block device. */

#include "driver.h"

#include <linux/aio_abi.h>

#define MAX_DEPTH	32
#define DISK_SIZE	(16 << 20)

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

void on_disk(char **words)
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
