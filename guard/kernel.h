/* The program's calls to NVIDIA's kernel driver, and the library's own questions to it. */
#pragma once

#include "accounts.h"
#include "kernel_api.h"

typedef int ioctl_fn(int fd, unsigned long request, void *argument);

struct call {
	ioctl_fn *next;
	int fd;
	unsigned long request;
	void *argument;
};

/* kernel.c. The questions use the descriptor of the program's call, and say whether the driver agreed. */
int pass_on(const struct call *call);
bool kernel_ask(const struct call *call, unsigned escape, void *argument, unsigned size);
bool kernel_control(const struct call *call, struct kernel_object object, uint32_t command, void *data, uint32_t size);
uint32_t *kernel_status(const struct call *call, unsigned size); /* of an ESC_ALLOC. NULL: its layout is unknown */

/* devices.c */
#define OBJECT_KEY(client, handle) ((uint64_t)(client) << 32 | (handle))
void open_subdevice(const struct call *call, struct kernel_object object);
void enter_instance(const struct call *call, struct kernel_object object, uint32_t class); /* of MIG */
LOCKED struct holding *device_of(uint32_t client, uint32_t handle); /* which the object is, or is under */
struct holding copy_of_device(uint32_t client, uint32_t handle); /* all 0 if there is none */

/* memory.c. Each makes the program's call, or refuses it. */
int kernel_allocates(const struct call *call, struct kernel_alloc *request, unsigned size);
int kernel_allocates_memory(const struct call *call, struct kernel_alloc_memory *request);
int kernel_uses_heap(const struct call *call, struct kernel_heap *request);
int kernel_frees(const struct call *call, struct kernel_object object, const uint32_t *status);

/* memory.c, view.c and slices.c. These follow the program's call. */
void object_duplicated(const struct kernel_duplicate *request);
void lower_figures(const struct call *call, const struct kernel_control *request);
void slice_was_set(const struct call *call, const struct kernel_control *request);
void slices_renew(bool may_wait); /* for the lock, which a signal handler's own thread may hold */

extern _Atomic bool has_counted; /* whether an allocation was ever recognised */
extern __thread uint64_t last_free; /* the figure of free memory that this thread was last given */
uint64_t visible_total(const struct gpu *gpu, uint64_t total);
uint64_t visible_free(struct gpu *gpu, uint64_t free_on_card);
