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
	if (escape == ESC_CONTROL && size == sizeof *control)
		return control->command == CONTROL_TIME_SLICE ? kernel_sets_slice(call, control)
							      : kernel_controls(call, control);
	if (escape == ESC_DUPLICATE && size == sizeof(struct kernel_duplicate))
		return kernel_duplicates(call, argument);
	if (escape == ESC_ALLOC_MEMORY && size == sizeof(struct kernel_alloc_memory))
		return kernel_allocates_memory(call, argument);
	if (escape == ESC_HEAP && size == sizeof(struct kernel_heap))
		return kernel_uses_heap(call, argument);
	return pass_on(call);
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

static void *_Atomic libc_ioctl;

static int ioctl_for_libc(int fd, unsigned long request, void *argument)
{
	return route(fd, request, argument, libc_ioctl);
}

void ioctl_replace_in(const struct dl_phdr_info *libc)
{
	if (NEXT(ioctl)) /* while that can still be found */
		redirect_symbol(libc, "ioctl", ioctl_for_libc, &libc_ioctl);
}
