/* ioctl, by which all of NVIDIA's libraries get GPU memory from the kernel: CUDA, NVML, OpenCL and Vulkan alike. */
#include "libcuda.h"

EXPORT ioctl_fn ioctl; /* on x86-64 and aarch64, a variadic argument is passed like a fixed one */

static int dispatch(const struct call *call, unsigned escape, unsigned size, void *argument)
{
	struct kernel_alloc *alloc = argument;
	struct kernel_free *freeing = argument;
	struct kernel_control *control = argument;
	if (escape == ESC_ALLOC && size >= sizeof *alloc) {
		if (alloc->class == CLASS_DEVICE)
			hooks_install(); /* cuInit comes here, however libcuda was loaded */
		return kernel_allocates(call, alloc, size);
	}
	if (escape == ESC_FREE && size == sizeof *freeing)
		return kernel_frees(call, freeing->object, &freeing->status);
	if (escape == ESC_ALLOC_MEMORY && size == sizeof(struct kernel_alloc_memory))
		return kernel_allocates_memory(call, argument);
	if (escape == ESC_HEAP && size == sizeof(struct kernel_heap))
		return kernel_uses_heap(call, argument);
	int result = pass_on(call);
	if (!result && escape == ESC_CONTROL && size == sizeof *control && !control->status && control->parameters)
		control->command == CONTROL_TIME_SLICE ? slice_was_set(call, control) : lower_figures(call, control);
	if (!result && escape == ESC_DUPLICATE && size == sizeof(struct kernel_duplicate))
		object_duplicated(argument);
	return result;
}

HOT static int examine(int fd, unsigned long request, void *argument, ioctl_fn *next)
{
	static __thread bool is_examining; /* a library that wraps ioctl may send a call back here */
	if ((request >> 30 & 3) != READ_AND_WRITE || !argument || is_examining || !guarding())
		return next(fd, request, argument);
	is_examining = true;
	int result =
		dispatch(&(struct call){next, fd, request, argument}, request & 0xff, request >> 16 & 0x3fff, argument);
	slices_renew(true);
	is_examining = false;
	return result;
}

static inline int route(int fd, unsigned long request, void *argument, ioctl_fn *next)
{
	return LIKELY((request >> 8 & 0xff) != KERNEL_TYPE) ? next(fd, request, argument)
							    : examine(fd, request, argument, next);
}

int ioctl(int fd, unsigned long request, void *argument)
{
	return route(fd, request, argument, NEXT(ioctl));
}

void *_Atomic libc_ioctl;

int ioctl_for_libc(int fd, unsigned long request, void *argument)
{
	return route(fd, request, argument, libc_ioctl);
}
