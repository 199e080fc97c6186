/* dlopen and dlsym, which show when libcuda may have been loaded. Neither's result is ever changed.
 *
 * What RTLD_NEXT means, and where dlopen searches, depends on the caller, whom libc knows by the return address.
 * So each stub jumps to the function that its route gives, and leaves no frame of its own. */
#include "carrying.h"

#if defined(__x86_64__)
#define JUMP(route)                                                                              \
	"endbr64\n"                                                                              \
	"push %rdi\n.cfi_adjust_cfa_offset 8\n"                                                  \
	"push %rsi\n.cfi_adjust_cfa_offset 8\n"                                                  \
	"push %rax\n.cfi_adjust_cfa_offset 8\n" /* aligns the stack */                           \
	"call " route "\n"                                                                       \
	"pop %rcx\n.cfi_adjust_cfa_offset -8\n"                                                  \
	"pop %rsi\n.cfi_adjust_cfa_offset -8\n"                                                  \
	"pop %rdi\n.cfi_adjust_cfa_offset -8\n"                                                  \
	"jmp *%rax\n"
#elif defined(__aarch64__)
#define JUMP(route)                                                                              \
	"hint 34\n" /* bti c */                                                                  \
	"stp x29, x30, [sp, -32]!\n.cfi_def_cfa_offset 32\n.cfi_offset 29, -32\n.cfi_offset 30, -24\n" \
	"stp x0, x1, [sp, 16]\n"                                                                 \
	"bl " route "\n"                                                                         \
	"mov x16, x0\n"                                                                          \
	"ldp x0, x1, [sp, 16]\n"                                                                 \
	"ldp x29, x30, [sp], 32\n.cfi_def_cfa_offset 0\n.cfi_restore 29\n.cfi_restore 30\n"      \
	"br x16\n"
#else
#error "the driver layer is for x86-64 and aarch64"
#endif

#define STUB(name)                                                                                    \
	__asm__(".pushsection .text\n.balign 16\n.globl " #name "\n.type " #name ", %function\n" #name \
		":\n.cfi_startproc\n" JUMP(#name "_route") ".cfi_endproc\n.size " #name ", . - " #name "\n.popsection")
#define ROUTE EARLY __attribute__((used)) /* called by its stub alone */

STUB(dlopen);
STUB(dlsym);
STUB(dlsym_for_libc);
__attribute__((visibility("hidden"))) void dlsym_for_libc(void);

/* Not an atomic, as in symbols.c. A race only delays a look until CUDA's first lookup or request. */
static volatile bool has_opened;
static void *_Atomic libc_dlsym;

/* For those who will bind to libc's own functions, past any that are preloaded. Before glibc 2.34, dlsym is
 * libdl's. The next definitions are looked up first, while they can still be found. */
static void replace_in_libc(void)
{
	struct dl_phdr_info home;
	if (libc_dlsym || !NEXT(dlsym) || !NEXT_ADDRESS(ioctl) || !guarding() || !find_object("libc.so", &home))
		return;
	redirect_symbol(&home, "ioctl", ioctl_for_libc, &libc_ioctl);
	exec_replace_in(&home);
	redirect_symbol(&home, "dlsym", dlsym_for_libc, &libc_dlsym);
	if (find_object("libdl.so", &home))
		redirect_symbol(&home, "dlsym", dlsym_for_libc, &libc_dlsym);
}

/* A program enters what it has opened through dlsym, so a library that brought libcuda along is seen here too.
 * glibc is asked first: walking its objects takes a lock that stays locked in a child that is forked meanwhile.
 * musl has no such lock, and would keep the error of a failed lookup. */
ROUTE void *dlsym_route(void *handle, const char *name)
{
	bool is_cudas = name && name[0] == 'c' && name[1] == 'u' && name[2] >= 'A' && name[2] <= 'Z';
	bool is_opened = handle != RTLD_NEXT && handle != RTLD_DEFAULT;
	if (is_opened && name && preload.own && starts_programs(name)) /* as by ctypes.CDLL("libc.so.6") */
		replace_in_libc();
	if (is_cudas || (has_opened && is_opened)) {
		has_opened = false;
		if (is_cudas || !&_r_debug || NEXT(dlsym)(handle, "cuInit"))
			hooks_install();
	}
	return NEXT(dlsym);
}

ROUTE void *dlsym_for_libc_route(void *handle, const char *name)
{
	dlsym_route(handle, name);
	return libc_dlsym;
}

ROUTE void *dlopen_route(const char *name, int mode)
{
	if (mode & RTLD_DEEPBIND)
		replace_in_libc();
	if (name && preload.own && strstr(name, "libpython")) /* as in a frozen program */
		fractions_convert(PYTHON_WITHOUT_HOOK, TO_VISIBLE_CARD);
	has_opened = true;
	return NEXT(dlopen);
}

/* Only glibc passes the arguments. The hooks are for a program that is linked with libcuda. */
__attribute__((constructor)) static void start(int argc, char **argv)
{
	if (environment_read(environ)) {
		environment_hide(&_r_debug ? argc : 0, argv);
		find_next(NEXT_execve, "execve"); /* or else each child of a shell would, with page faults */
	}
	hooks_install();
}
