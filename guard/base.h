/* What all parts of the library use. The parts import one way: carrying.h, libcuda.h, kernel.h, accounts.h, and this. */
#pragma once

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <link.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#pragma weak _r_debug /* glibc's list of loaded objects, which musl lacks */

#define EXPORT __attribute__((visibility("default")))
#define UNUSED __attribute__((unused))
/* For code that a sanitizer's runtime reaches through dlsym before it has started. It calls no libc either. */
#define EARLY __attribute__((no_sanitize("address", "thread", "undefined")))

/* The path of a request to the kernel is compiled into one function, less what it seldom needs. At an ordinary
 * rate its cost is that of cache and TLB misses, so large variables that it never reads are kept apart. */
#define HOT __attribute__((flatten, hot, noinline))
#define COLD __attribute__((noinline))
#define COLD_DATA __attribute__((section(".bss.cold")))
#define LIKELY(condition) __builtin_expect(!!(condition), 1)

enum { GPU_PAGE = 2 << 20 };
enum { LONGEST_STRING = 128 << 10 }; /* an argument or a variable, with its NUL */

static inline uint64_t least(uint64_t a, uint64_t b)
{
	return a < b ? a : b;
}

/* Arithmetic on sizes that a program chose saturates, so that an absurd request is refused. */
static inline uint64_t plus(uint64_t a, uint64_t b)
{
	return a + least(b, UINT64_MAX - a);
}

static inline uint64_t minus(uint64_t a, uint64_t b)
{
	return a - least(a, b);
}

static inline uint64_t round_up(uint64_t bytes, uint64_t step)
{
	return plus(bytes, (step - bytes % step) % step);
}

/* Gives the figure afterwards. */
static inline uint64_t raise_to(_Atomic uint64_t *figure, uint64_t value)
{
	uint64_t seen = *figure;
	while (seen < value && !atomic_compare_exchange_weak(figure, &seen, value))
		;
	return seen < value ? value : seen;
}

/* lock.c: the one lock over this process's books. It is never held across a call to the driver, and no other
 * process ever waits for it. */
bool try_lock(void);
void lock(void);
void unlock(void);
void nap(long moments);
/* Holds it to the end of the block. */
#define LOCK_FOR_SCOPE() UNUSED __attribute__((cleanup(unlock_scope))) bool is_locked = (lock(), true)
static inline void unlock_scope(bool *is_locked UNUSED)
{
	unlock();
}

/* message.c: one line on standard error. */
__attribute__((format(printf, 1, 2))) void say(const char *format, ...);
#define SAY_ONCE(...)                               \
	({                                          \
		static _Atomic bool said;           \
		if (!atomic_exchange(&said, true))  \
			say(__VA_ARGS__);           \
	})

/* variables.c. A variable is NAME=VALUE, and an environment may be NULL. */
size_t count_variables(char *const env[]);
const char *value_in(const char *variable, const char *name); /* NULL: it has another name */
char **find_variable(char *const env[], const char *name);
const char *find_value(char *const env[], const char *name);
void *map_memory(size_t size); /* NULL: there is none */
void *keep_memory(size_t size); /* zeroed memory that is never freed, or NULL */
char *kept_text(const char *prefix, const char *text, size_t most); /* the two joined. NULL for a text that is NULL */

/* symbols.c. An entry of an object's dynamic section, as a number or as an address. 0: it has none. */
uintptr_t dynamic_number(const struct link_map *object, int tag);
const void *dynamic_table(const struct link_map *object, int tag);
/* The object's first definition of a function, or the next one after `after`. NULL: there is none. */
const ElfW(Sym) *find_symbol(const struct link_map *object, const char *name, const ElfW(Sym) *after);
/* The first definition in the objects that were loaded after this one, or NULL. */
void *next_definition(const char *name);
void *any_definition(const char *name);
bool is_wrapped(const char *name); /* whether a library between this one and libc defines it too */
const struct link_map *own_object(void);

/* The functions that the program would have had without this library. NEXT(dlsym) has dlsym's type. */
#define STARTERS(X)                                                                                        \
	X(execve) X(execv) X(execvp) X(execvpe) X(execl) X(execlp) X(execle) X(fexecve) X(execveat) X(posix_spawn) \
	X(posix_spawnp) X(system) X(popen)
#define NEXT_INDEX(name) NEXT_##name,
enum next {
	NEXT_dlsym, NEXT_dlopen, NEXT_dl_iterate_phdr, NEXT_ioctl, NEXT_getenv, NEXT__exit, STARTERS(NEXT_INDEX) NEXT_COUNT
};
#define NEXT_ADDRESS(name) (next_functions[NEXT_##name] ?: find_next(NEXT_##name, #name))
#define NEXT(name) ((__typeof__(name) *)NEXT_ADDRESS(name))
extern void *volatile next_functions[NEXT_COUNT];
void *find_next(enum next function, const char *name);

/* redirect.c. The first loaded object whose file's name begins so. */
bool find_object(const char *name, struct dl_phdr_info *object);
/* The protection that the loader has left these bytes with. 0: they are not in the object. */
int protection(const struct dl_phdr_info *object, uintptr_t address, size_t size);
bool is_beside(const void *address, const char *function); /* whether its object defines that function */
/* If the object has the function, stores its address in `original`, and points the symbol table to `replacement` for
 * every later lookup and binding. Either may be NULL. False if that table cannot be written. */
bool redirect_symbol(const struct dl_phdr_info *object, const char *name, void *replacement, void *_Atomic *original);
/* Changes the bindings that loaded objects already have to these functions. The replacements end with NULL. */
void redirect_bindings(void *_Atomic const *originals, void *const *replacements);
