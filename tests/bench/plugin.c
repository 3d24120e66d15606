// SPDX-License-Identifier: GPL-2.0
/*
 * A QEMU plugin that counts what a one-CPU guest executes from START_MARK to STOP_MARK, without
 * adding an instruction to it. At STOP_MARK it writes a line for each block of code that ran
 * to the file named by its argument out=:
 *
 *	address runs instructions callee stored
 *
 * If the block ends in a call, `stored` is the bytes that `callee` wrote before it called or returned.
 */

#include "marks.h"

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Debian does not package qemu-plugin.h. This is the part of its version 4 that is needed. */
int qemu_plugin_version = 4;
enum { NO_REGISTERS = 0, STORES = 2 };
void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t id, void (*)(uint64_t, void *));
void qemu_plugin_register_vcpu_tb_exec_cb(void *tb, void (*)(unsigned int, void *), int, void *);
void qemu_plugin_register_vcpu_insn_exec_cb(void *insn, void (*)(unsigned int, void *), int, void *);
void qemu_plugin_register_vcpu_mem_cb(void *insn, void (*)(unsigned int, uint32_t, uint64_t, void *),
				      int, int, void *);
void qemu_plugin_reset(uint64_t id, void (*done)(uint64_t));
uint64_t qemu_plugin_tb_vaddr(const void *tb);
size_t qemu_plugin_tb_n_insns(const void *tb);
void *qemu_plugin_tb_get_insn(const void *tb, size_t index);
size_t qemu_plugin_insn_data(const void *insn, void *bytes, size_t room);
unsigned int qemu_plugin_mem_size_shift(uint32_t info);

#define X86_CALL	0xe8
#define X86_RETURN	0xc3

struct block {
	struct block *next_run;
	uint64_t address, instructions, runs, callee, stored;
	bool calls, returns;
};

static char *output;
static bool counting;
static struct block *have_run, *previous, *caller;

static bool in_kernel(uint64_t address)
{
	return address >> 63;
}

static void entered(unsigned int cpu, void *data)
{
	struct block *block = data;

	if (!counting)
		return;
	if (!block->runs++) {
		block->next_run = have_run;
		have_run = block;
	}
	if (previous && previous->calls) {
		caller = previous;
		/* The first is the true one, unless an interrupt came just then. */
		if (!caller->callee)
			caller->callee = block->address;
	} else if (previous && previous->returns) {
		caller = NULL;
	}
	previous = block;
}

static void stored(unsigned int cpu, uint32_t info, uint64_t address, void *data)
{
	if (caller)
		caller->stored += 1 << qemu_plugin_mem_size_shift(info);
}

static void start(unsigned int cpu, void *data)
{
	counting = true;
}

static void stop(unsigned int cpu, void *data)
{
	FILE *file = fopen(output, "w");

	if (!file) {
		perror(output);
		exit(1);
	}
	for (struct block *block = have_run; block; block = block->next_run) {
		fprintf(file, "%lu %lu %lu %lu %lu\n", block->address, block->runs,
			block->runs * block->instructions, block->callee, block->stored);
		block->runs = block->callee = block->stored = 0;
	}
	fclose(file);
	have_run = previous = caller = NULL;
	counting = false;
}

static void translated(uint64_t id, void *tb)
{
	static const uint8_t start_mark[] = { START_MARK }, stop_mark[] = { STOP_MARK };
	struct block *block = calloc(1, sizeof(*block));

	if (!block)
		abort();
	block->address = qemu_plugin_tb_vaddr(tb);
	block->instructions = qemu_plugin_tb_n_insns(tb);
	qemu_plugin_register_vcpu_tb_exec_cb(tb, entered, NO_REGISTERS, block);

	for (size_t i = 0; i < block->instructions; i++) {
		void *insn = qemu_plugin_tb_get_insn(tb, i);
		uint8_t bytes[sizeof(start_mark)] = {};

		qemu_plugin_insn_data(insn, bytes, sizeof(bytes));
		block->calls = bytes[0] == X86_CALL;
		block->returns = bytes[0] == X86_RETURN;
		if (!memcmp(bytes, start_mark, sizeof(bytes)))
			qemu_plugin_register_vcpu_insn_exec_cb(insn, start, NO_REGISTERS, NULL);
		else if (!memcmp(bytes, stop_mark, sizeof(bytes)))
			qemu_plugin_register_vcpu_insn_exec_cb(insn, stop, NO_REGISTERS, NULL);
		else if (in_kernel(block->address))
			qemu_plugin_register_vcpu_mem_cb(insn, stored, NO_REGISTERS, STORES, NULL);
	}
}

static void armed(uint64_t id)
{
	qemu_plugin_register_vcpu_tb_trans_cb(id, translated);
}

/* A reset makes QEMU translate everything again. */
static void arm(unsigned int cpu, void *id)
{
	qemu_plugin_reset((uintptr_t)id, armed);
}

/* Counting slows QEMU, so the guest boots without it, up to ARM_MARK. */
static void translated_unarmed(uint64_t id, void *tb)
{
	static const uint8_t arm_mark[] = { ARM_MARK };

	if (in_kernel(qemu_plugin_tb_vaddr(tb)))
		return;
	for (size_t i = 0; i < qemu_plugin_tb_n_insns(tb); i++) {
		void *insn = qemu_plugin_tb_get_insn(tb, i);
		uint8_t bytes[sizeof(arm_mark)] = {};

		qemu_plugin_insn_data(insn, bytes, sizeof(bytes));
		if (!memcmp(bytes, arm_mark, sizeof(bytes)))
			qemu_plugin_register_vcpu_insn_exec_cb(insn, arm, NO_REGISTERS, (void *)id);
	}
}

int qemu_plugin_install(uint64_t id, const void *info, int argc, char **argv)
{
	if (argc != 1 || strncmp(argv[0], "out=", 4)) {
		fputs("the plugin takes one argument, out=FILE\n", stderr);
		return -1;
	}
	output = strdup(argv[0] + 4);
	qemu_plugin_register_vcpu_tb_trans_cb(id, translated_unarmed);
	return 0;
}
