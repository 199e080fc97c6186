/* The ways into the handlers: by linking, by dlsym and by cuGetProcAddress.
 *
 * A hook has two entries. The exported one passes the call to whatever the program would have been linked
 * with, which may be another preloaded library. The one that lookups hand out passes it to the driver, so
 * that such a library does not call itself when it looks the driver up. */
#include "hooks.h"

#include <dlfcn.h>
#include <stdatomic.h>
#include <string.h>

#include "claim.h"
#include "driver.h"
#include "lock.h"
#include "message.h"
#include "pools.h"
#include "records.h"
#include "refusal.h"
#include "speed.h"
#include "symbols.h"

static _Atomic enum { UNDECIDED, IDLE, GUARDING } mode;
/* Set during a handler. A call that comes back here from further down is already counted. */
static __thread bool handling;

/* A child holds none of its parent's GPU memory, so it starts afresh, and trusts nothing that another thread
 * may have been changing. The lock is not taken before a fork: a program's own atfork handler may then wait
 * for a thread that needs it. */
static void start_child(void)
{
	records_forget();
	contexts_forget();
	pools_forget();
	refusals_forget();
	gpus_forget();
	unlock();
}

static void watch_forks(void)
{
	typedef void step(void);
	static atomic_flag watching = ATOMIC_FLAG_INIT;
	if (atomic_flag_test_and_set(&watching))
		return;
	int (*in_glibc)(step *, step *, step *, void *) = next_definition("__register_atfork");
	int (*in_musl)(step *, step *, step *) = in_glibc ? NULL : next_definition("pthread_atfork");
	if (in_glibc)
		in_glibc(NULL, NULL, start_child, NULL);
	else if (in_musl)
		in_musl(NULL, NULL, start_child);
}

COLD static void decide(void)
{
	watch_forks();
	lock();
	if (mode == UNDECIDED)
		mode = gpus_start() ? GUARDING : IDLE;
	unlock();
}

static inline bool guarding(void)
{
	if (mode == GUARDING)
		return true;
	if (mode == UNDECIDED)
		decide();
	return mode == GUARDING;
}

bool has_plan(void)
{
	return guarding();
}

bool viewing(void)
{
	return guarding() && plan.view;
}

/* An API is its result's type, its error for a missing function, and the test of whether its hooks act. */
#define CUDA_API CUresult, CUDA_ERROR_NOT_FOUND, guarding
#define NVML_API nvmlReturn_t, NVML_ERROR_FUNCTION_NOT_FOUND, viewing

#define ENTRY(...) ENTRY_OF(__VA_ARGS__)
#define ENTRY_OF(type, missing, acts, entry, function_type, source, handler, parameters, arguments) \
	static type entry parameters                                                                \
	{                                                                                           \
		function_type *real = source;                                                       \
		if (!real)                                                                          \
			return missing;                                                             \
		if (handling || !acts())                                                            \
			return real arguments;                                                      \
		handling = true;                                                                    \
		type result = handler(real AND arguments);                                          \
		handling = false;                                                                   \
		return result;                                                                      \
	}

#define LOOKED_UP(api, symbol, ...) \
	ENTRY(api##_API, symbol##_looked_up, symbol##_fn, driver_functions[symbol##_index], __VA_ARGS__)
#define EXPORTED(api, symbol, ...)                                                                 \
	ENTRY(api##_API, symbol##_exported, symbol##_fn, driver_next(symbol##_index), __VA_ARGS__) \
	EXPORT extern symbol##_fn symbol __attribute__((alias(#symbol "_exported")));

#define CUDA_LOOKED_UP(name, suffix, version, ...) LOOKED_UP(CUDA, name##suffix, __VA_ARGS__)
#define CUDA_EXPORTED(name, suffix, version, ...) EXPORTED(CUDA, name##suffix, __VA_ARGS__)
#define NVML_LOOKED_UP(name, suffix, version, ...) LOOKED_UP(NVML, name##suffix, __VA_ARGS__)
#define NVML_EXPORTED(name, suffix, version, ...) EXPORTED(NVML, name##suffix, __VA_ARGS__)
HOOKS(CUDA_LOOKED_UP)
EXPORTED_HOOKS(CUDA_EXPORTED)
NVML_HOOKS(NVML_LOOKED_UP)
NVML_HOOKS(NVML_EXPORTED)

#define ROW(name, suffix, version, ...) {#name, version, name##suffix##_looked_up},
static const struct {
	const char *name;
	int version;
	void *looked_up;
} hooks[HOOK_COUNT] = {ALL_HOOKS(ROW)};

#define ADDRESS(name, suffix, ...) [name##suffix##_index] = name##suffix##_exported,
static void *const exported[HOOK_COUNT] = {EXPORTED_HOOKS(ADDRESS) NVML_HOOKS(ADDRESS)};

int hook_named(const char *symbol)
{
	for (int i = 0; i < HOOK_COUNT; i++)
		if (!strcmp(symbol, driver_symbols[i]))
			return i;
	return -1;
}

/* What a search that found our export would have given without this library. */
static void *behind_export(const char *symbol)
{
	void *found = next_dlsym()(RTLD_NEXT, symbol);
	/* Old releases of glibc report no error for RTLD_NEXT, so the search fails once more, in libc. */
	return found ? found : next_dlsym()(open_library("libc.so.6", RTLD_NOLOAD), symbol);
}

void *look_up_hooked(void *handle, const char *symbol)
{
	int hook = hook_named(symbol);
	/* First, so that dlerror is about the program's own search. */
	bool loaded = driver_bind(hook);
	void *found = next_dlsym()(handle, symbol);
	if (!found)
		return NULL;
	if (found == exported[hook] && !(loaded && driver_functions[hook]))
		return behind_export(symbol);
	bool replaced = found == driver_functions[hook] && (is_nvml_function(hook) ? viewing() : guarding());
	return replaced ? hooks[hook].looked_up : found;
}

/* What the driver answers for the revision that a hook was written for. */
static void *known_revision(int hook)
{
	cuuint64_t flags = strstr(driver_symbols[hook], "_ptsz") ? CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM
								 : CU_GET_PROC_ADDRESS_LEGACY_STREAM;
	void *found = NULL;
	return DRIVER(cuGetProcAddress, hooks[hook].name, &found, hooks[hook].version, flags) ? NULL : found;
}

/* Only a pointer whose ABI is known is replaced. NVIDIA's driver hands out its exports; one in two layers,
 * as under WSL, hands out those of the inner layer. */
static void *replacement(const char *name, void *found, int version)
{
	bool revised = false;
	for (int i = 0; i < HOOK_COUNT; i++)
		if (found == driver_functions[i] && !strcmp(name, hooks[i].name))
			return hooks[i].looked_up;
	for (int i = 0; i < HOOK_COUNT; i++) {
		if (!driver_functions[i] || version < hooks[i].version || strcmp(name, hooks[i].name))
			continue;
		if (found == known_revision(i))
			return hooks[i].looked_up;
		revised = true;
	}
	if (revised)
		SAY_ONCE("the driver layer does not know %s of CUDA %d.%d, and does not count what it does", name,
			 version / 1000, version % 1000 / 10);
	return found;
}

static CUresult replace(CUresult result, const char *name, void **found, int version)
{
	if (result == CUDA_SUCCESS && name && found && *found)
		*found = replacement(name, *found, version);
	return result;
}

CUresult get_proc_address(cuGetProcAddress_fn *real, const char *name, void **found, int version, cuuint64_t flags)
{
	return replace(real(name, found, version, flags), name, found, version);
}

CUresult get_proc_address_v2(cuGetProcAddress_v2_fn *real, const char *name, void **found, int version,
			     cuuint64_t flags, CUdriverProcAddressQueryResult *status)
{
	return replace(real(name, found, version, flags, status), name, found, version);
}
