/* A user's own preloaded library. It prints the size of each request for video memory, and finds the real ioctl
 * anew for each call. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>

int ioctl(int fd, unsigned long request, uint32_t *call)
{
	if ((uint32_t)request == 0xc030462b && call[3] == 0x40)
		fprintf(stderr, "%lu\n", ((uint64_t **)call)[2][8]);
	__typeof__(ioctl) *real = dlsym(RTLD_NEXT, "ioctl");
	return real(fd, request, call);
}
