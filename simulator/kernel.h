/* The simulated kernel driver, and how the simulated libraries call it. The numbers and offsets are those of
 * NVIDIA's open kernel modules, and are kept apart from guard/'s so that each checks the other. */
#ifndef SIMGPU_KERNEL_H
#define SIMGPU_KERNEL_H

#include <stddef.h>

#include "card.h"

#define AT(type, base, offset) (*(type *)((char *)(base) + (offset)))
#define REQUEST(escape, size) (3ul << 30 | (unsigned long)(size) << 16 | 'F' << 8 | (escape))

enum {
	ALLOC_MEMORY = 0x27,
	FREE = 0x29,
	CONTROL = 0x2a,
	ALLOC = 0x2b,
	DUPLICATE = 0x34,
	HEAP = 0x4a,
	CARD_INFO = 0xc8
};
enum { SYSTEM_MEMORY = 0x3e, CLIENT = 0x41, DEVICE = 0x80, SUBDEVICE = 0x2080, CHANNEL_GROUP = 0xa06c };
enum { GPU_INSTANCE = 0xc637, COMPUTE_INSTANCE = 0xc638 };
enum { NO_PERMISSION = 0x1b, INVALID_ARGUMENT = 0x1f, INVALID_HANDLE = 0x33, NO_MEMORY = 0x51, NOT_SUPPORTED_HERE = 0x56 };
enum { TOTAL_RAM = 8, HEAP_SIZE = 9, HEAP_FREE = 0x16 };
enum { PAGE = 2 << 20 };
#define GET_SIZES 0x20801303u
#define SET_TIME_SLICE 0xa06c0103u

/* kernel.c: serves a request as the kernel would. */
int kernel_serve(unsigned long request, void *argument);
/* A test's hook, or NULL: see simgpu_interfere. */
extern int (*interference)(const char *call);

/* kernel_door.c: the descriptor that stands for /dev/nvidiactl. */
API int simgpu_descriptor(void);

/* kernel_client.c. Each library has a client of its own for each card, which the first of these opens.
 * Without `computes`, that of a MIG instance enters only the GPU instance. */
void open_client(int card, bool computes);
/* These give a handle, or 0 where the kernel refused. */
uint32_t ask_for_memory(int card, uint64_t bytes);
uint32_t ask_for_channels(int card);
void ask_for_slice(int card, uint32_t channels);
void free_handle(int card, uint32_t handle); /* which may be 0 */
/* Replaces each index by that size in bytes. */
void ask_for_sizes(int card, uint64_t *sizes, unsigned count);

#endif
