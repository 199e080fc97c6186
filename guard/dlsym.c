/* dlsym, by which CUDA's runtime and most language bindings reach the driver.
 *
 * What RTLD_NEXT and RTLD_DEFAULT mean depends on the caller, whom libc knows by the return address. So the
 * stub jumps to the function that dlsym_route picks, and leaves no frame of its own. */
#include <dlfcn.h>

#include "hooks.h"
#include "symbols.h"

#if defined(__x86_64__)
#define STUB                                                                                     \
	"endbr64\n"                                                                              \
	"push %rdi\n.cfi_adjust_cfa_offset 8\n"                                                  \
	"push %rsi\n.cfi_adjust_cfa_offset 8\n"                                                  \
	"push %rax\n.cfi_adjust_cfa_offset 8\n" /* aligns the stack */                           \
	"call dlsym_route\n"                                                                     \
	"pop %rcx\n.cfi_adjust_cfa_offset -8\n"                                                  \
	"pop %rsi\n.cfi_adjust_cfa_offset -8\n"                                                  \
	"pop %rdi\n.cfi_adjust_cfa_offset -8\n"                                                  \
	"jmp *%rax\n"
#elif defined(__aarch64__)
#define STUB                                                                                     \
	"hint 34\n" /* bti c */                                                                  \
	"stp x29, x30, [sp, -32]!\n.cfi_def_cfa_offset 32\n.cfi_offset 29, -32\n.cfi_offset 30, -24\n" \
	"stp x0, x1, [sp, 16]\n"                                                                 \
	"bl dlsym_route\n"                                                                       \
	"mov x16, x0\n"                                                                          \
	"ldp x0, x1, [sp, 16]\n"                                                                 \
	"ldp x29, x30, [sp], 32\n.cfi_def_cfa_offset 0\n.cfi_restore 29\n.cfi_restore 30\n"      \
	"br x16\n"
#else
#error "the driver layer is for x86-64 and aarch64"
#endif

__asm__(".pushsection .text\n.balign 16\n.globl dlsym\n.type dlsym, %function\n"
	"dlsym:\n.cfi_startproc\n" STUB ".cfi_endproc\n.size dlsym, . - dlsym\n.popsection");

/* Called by the stub alone. */
EARLY __attribute__((used)) dlsym_fn *dlsym_route(void *handle, const char *name)
{
	bool nvidias = name && ((name[0] == 'c' && name[1] == 'u') || (name[0] == 'n' && name[1] == 'v'));
	bool ours = handle != RTLD_NEXT && nvidias && hook_named(name) >= 0;
	return ours ? look_up_hooked : next_dlsym();
}
