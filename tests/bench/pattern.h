/* SPDX-License-Identifier: GPL-2.0 */
/* The bytes of Tandem's checks, for the C module and for the driver. x86 is little-endian, as they are. */

#define PATTERN_SEED	0x9e3779b97f4a7c15ULL
#define PATTERN_STEP	0xd1b54a32d192ed03ULL

/* Kept in a register: knowing it, gcc would load another 64-bit constant for each unrolled word. */
static inline uint64_t pattern_step(void)
{
	uint64_t step = PATTERN_STEP;

	asm("" : "+r"(step));
	return step;
}

static inline void generate(void *data, uint32_t size, uint64_t number)
{
	uint64_t word = (number + 1) * PATTERN_SEED, step = pattern_step();
	uint64_t *next = data, *stop = next + size / 8, tail;

#pragma GCC unroll 8
	for (; next != stop; next++, word += step)
		*next = word;
	tail = word;
	if (size % 8)
		memcpy(next, &tail, size % 8);
}

static inline bool verify(const void *data, uint32_t size, uint64_t number)
{
	uint64_t word = (number + 1) * PATTERN_SEED, step = pattern_step();
	const uint64_t *next = data, *stop = next + size / 8;
	uint64_t tail;

#pragma GCC unroll 8
	for (; next != stop; next++, word += step)
		if (*next != word)
			return false;
	tail = word;
	return !(size % 8) || !memcmp(next, &tail, size % 8);
}
