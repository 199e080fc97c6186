/* The library's own questions to NVIDIA's kernel driver. */
#include "kernel.h"

int pass_on(const struct call *call)
{
	return call->next(call->fd, call->request, call->argument);
}

bool kernel_ask(const struct call *call, unsigned escape, void *argument, unsigned size)
{
	return !call->next(call->fd, (unsigned)READ_AND_WRITE << 30 | size << 16 | KERNEL_TYPE << 8 | escape, argument);
}

bool kernel_control(const struct call *call, struct kernel_object object, uint32_t command, void *data, uint32_t size)
{
	struct kernel_control control = {object.client, object.handle, command, .parameters = data, .size = size};
	return kernel_ask(call, ESC_CONTROL, &control, sizeof control) && !control.status;
}

/* Drivers 525 and 535 each moved the status within a request of the same size, and older ones do not tell their
 * release. A request without a client shows the place: it changes nothing, and only its status comes back set. */
COLD static unsigned find_status(const struct call *call, unsigned size)
{
	_Alignas(8) uint32_t probe[OLD_ALLOC / 4] = {[offsetof(struct kernel_alloc, class) / 4] = CLASS_DEVICE};
	if (kernel_ask(call, ESC_ALLOC, probe, size))
		for (unsigned offset = sizeof(struct kernel_alloc); offset < size; offset += 4)
			if (probe[offset / 4])
				return offset;
	return 0;
}

uint32_t *kernel_status(const struct call *call, unsigned size)
{
	static _Atomic unsigned found[2];
	unsigned offset = size == USUAL_ALLOC ? USUAL_STATUS : 0;
	if ((size == SHORT_ALLOC || size == OLD_ALLOC) && !(offset = found[size == OLD_ALLOC]))
		found[size == OLD_ALLOC] = offset = find_status(call, size);
	return offset ? (uint32_t *)((char *)call->argument + offset) : NULL;
}
