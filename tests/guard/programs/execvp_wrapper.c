/* Like fakechroot, it wraps execvp and not execvpe. */
#include <dlfcn.h>
#include <stdio.h>

int execvp(const char *name, char *const argv[])
{
	fputs("wrapped\n", stderr);
	return ((__typeof__(execvp) *)dlsym(RTLD_NEXT, "execvp"))(name, argv);
}
