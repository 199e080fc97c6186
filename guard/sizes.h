/* Arithmetic on sizes that a program chose. It saturates, so that an absurd request is refused. */
#ifndef GUARD_SIZES_H
#define GUARD_SIZES_H

#include <stdint.h>

enum { GPU_PAGE = 2 << 20, SMALL_BLOCK = 512 };

static inline uint64_t plus(uint64_t a, uint64_t b)
{
	return a > UINT64_MAX - b ? UINT64_MAX : a + b;
}

static inline uint64_t minus(uint64_t a, uint64_t b)
{
	return a > b ? a - b : 0;
}

static inline uint64_t times(uint64_t a, uint64_t b)
{
	uint64_t product;
	return __builtin_mul_overflow(a, b, &product) ? UINT64_MAX : product;
}

static inline uint64_t least(uint64_t a, uint64_t b)
{
	return a < b ? a : b;
}

static inline uint64_t most(uint64_t a, uint64_t b)
{
	return a > b ? a : b;
}

static inline uint64_t round_up(uint64_t bytes, uint64_t step)
{
	return plus(bytes, (step - bytes % step) % step);
}

/* What an allocation takes of the GPU. The driver packs those of up to half a page together. */
static inline uint64_t footprint(uint64_t bytes)
{
	return bytes > GPU_PAGE / 2 ? round_up(bytes, GPU_PAGE) : round_up(bytes, SMALL_BLOCK);
}

#endif
