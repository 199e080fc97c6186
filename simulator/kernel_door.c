/* Puts the simulated kernel behind libc's ioctl, where the real one would be. So a request passes through whatever
 * stands in front of that function, however the library that makes it was loaded.
 *
 * Only root could make a device, so this overwrites the start of libc's function with a jump. libcuda and NVML
 * each do so, and the later one passes the earlier one's requests on. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "kernel.h"

#if defined(__x86_64__)
static const unsigned char jump[] = {0xf3, 0x0f, 0x1e, 0xfa, 0xff, 0x25, 0, 0, 0, 0}; /* endbr64; jmp *0(%rip) */
#else
static const uint32_t jump[] = {0xd503245f, 0x58000050, 0xd61f0200}; /* bti c; ldr x16, .+8; br x16 */
#endif

typedef int ioctl_fn(int fd, unsigned long request, void *argument);

static ioctl_fn *earlier;
static int descriptor = -1;

static int door(int fd, unsigned long request, void *argument)
{
	if (fd == descriptor && (request >> 8 & 0xff) == 'F')
		return kernel_serve(request, argument);
	return earlier ? earlier(fd, request, argument) : (int)syscall(SYS_ioctl, fd, request, argument);
}

/* From libc's file, since a library in the process may have redirected the loaded symbol. */
static char *find_ioctl(void)
{
	Dl_info libc;
	int fd = dladdr(getppid, &libc) ? open(libc.dli_fname, O_RDONLY | O_CLOEXEC) : -1;
	off_t size = lseek(fd, 0, SEEK_END);
	char *file = mmap(NULL, (size_t)size, PROT_READ, MAP_PRIVATE, fd, 0), *found = NULL;
	close(fd);
	if (file == MAP_FAILED)
		return NULL;
	const ElfW(Ehdr) *header = (void *)file;
	const ElfW(Shdr) *sections = (void *)(file + header->e_shoff);
	for (const ElfW(Shdr) *section = sections; section < sections + header->e_shnum; section++) {
		const ElfW(Sym) *symbols = (void *)(file + section->sh_offset);
		for (size_t i = 0; section->sh_type == SHT_DYNSYM && i < section->sh_size / sizeof *symbols; i++)
			if (!strcmp(file + sections[section->sh_link].sh_offset + symbols[i].st_name, "ioctl"))
				found = (char *)libc.dli_fbase + symbols[i].st_value;
	}
	munmap(file, (size_t)size);
	return found;
}

/* Code has no shadow memory under a sanitizer, and a plain loop would become a call of memcpy. */
__attribute__((no_sanitize("address", "thread"))) static void copy(void *to, const void *from, size_t bytes)
{
	while (bytes--)
		((volatile char *)to)[bytes] = ((const volatile char *)from)[bytes];
}

static void open_door(void)
{
	char *code = find_ioctl(), *end = code + sizeof jump + sizeof earlier;
	char *page = (char *)((uintptr_t)code & -(uintptr_t)getpagesize());
	ioctl_fn *own = door;
	descriptor = open("/dev/null", O_RDWR | O_CLOEXEC);
	if (!code || descriptor < 0 || mprotect(page, (size_t)(end - page), PROT_READ | PROT_WRITE | PROT_EXEC)) {
		perror("simulated GPU: cannot get behind libc's ioctl");
		abort();
	}
	char present[sizeof jump];
	copy(present, code, sizeof jump);
	if (!memcmp(present, jump, sizeof jump))
		copy(&earlier, code + sizeof jump, sizeof earlier);
	copy(code + sizeof jump, &own, sizeof own);
	copy(code, jump, sizeof jump);
	__builtin___clear_cache(code, end);
	mprotect(page, (size_t)(end - page), PROT_READ | PROT_EXEC);
}

int simgpu_descriptor(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	pthread_once(&once, open_door);
	return descriptor;
}
