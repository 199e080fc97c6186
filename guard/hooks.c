/* The ways into the handlers of CUDA's calls: libcuda's own symbols, which linking and dlsym use, and
 * cuGetProcAddress. A library that wraps one of these calls sees it first, and then reaches the handler. */
#include "libcuda.h"

/* The handlers are known here only by their symbols, and all with one type. The pointer is volatile, so that the
 * compiler never compares that type with the handler's own. */
#define WRAP(name, suffix, version, handler)                                                        \
	CUresult handler##_symbol(cuda_fn *, word, word, word, word, word) __asm__(#handler);       \
	static CUresult name##suffix##_entry(word a, word b, word c, word d, word e)                \
	{                                                                                           \
		static __typeof__(handler##_symbol) *volatile const untyped = handler##_symbol;     \
		return untyped(driver_functions[name##suffix##_index], a, b, c, d, e);              \
	}
#define OBSERVE(name, suffix, version, handler)                                                     \
	void handler##_symbol(uint64_t, word, word, word) __asm__(#handler);                        \
	static CUresult name##suffix##_entry(word a, word b, word c, word d, word e)                \
	{                                                                                           \
		static __typeof__(handler##_symbol) *volatile const untyped = handler##_symbol;     \
		uint64_t mark = holdings_mark;                                                      \
		CUresult result = driver_functions[name##suffix##_index](a, b, c, d, e);            \
		if (result == CUDA_SUCCESS)                                                         \
			untyped(mark, a, b, c);                                                     \
		return result;                                                                      \
	}
WRAPPED(WRAP)
WAITS(WRAP)
OBSERVED(OBSERVE)

#define ADDRESS(name, suffix, ...) name##suffix##_entry,
static void *const entry_lists[2][FUNCTION_COUNT] = {{HOOKS(ADDRESS)}, {HOOKS(ADDRESS) WAITS(ADDRESS)}};

#define ROW(name, suffix, version, handler) {#name, #name #suffix, version},
static const struct {
	char name[32], symbol[32];
	int version;
} functions[FUNCTION_COUNT] = {HOOKS(ROW) WAITS(ROW) QUERIES(ROW)};

/* Threads that come together each do all of it, since one that waited might be holding the loader's lock. */
COLD void hooks_install(void)
{
	static _Atomic bool is_installed;
	void *_Atomic *originals = (void *_Atomic *)driver_functions;
	struct dl_phdr_info libcuda;
	if (is_installed || !find_object("libcuda.so", &libcuda) || !guarding())
		return;
	void *const *entries = entry_lists[plan.has_slices];
	for (int i = FUNCTION_COUNT; i--;) /* the queries first, which the handlers need */
		if (!redirect_symbol(&libcuda, functions[i].symbol, entries[i], &originals[i]))
			report_uncounted();
	/* This keeps libcuda loaded. It also waits for a library that another thread is binding to the old symbols. */
	NEXT(dlopen)(libcuda.dlpi_name, RTLD_LAZY | RTLD_NOLOAD);
	redirect_bindings(originals, entries);
	is_installed = true;
}

/* NVIDIA's driver hands out its exports. One in two layers, as under WSL, hands out those of the inner layer. */
static bool is_revision(cuda_fn *found, int hook)
{
	word flags = strstr(functions[hook].symbol, "_pt") ? CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM
							   : CU_GET_PROC_ADDRESS_LEGACY_STREAM;
	cuda_fn *known = driver_functions[hook];
	if (known && known != found)
		DRIVER(cuGetProcAddress, functions[hook].name, &known, functions[hook].version, flags);
	return known == found;
}

/* Only a pointer whose ABI is known is replaced. */
void address_found(uint64_t mark UNUSED, const char *name, cuda_fn **found, int version)
{
	void *const *entries = entry_lists[plan.has_slices];
	bool is_revised = false;
	for (int i = 0; name && found && *found && entries[i]; i++) {
		if (strcmp(name, functions[i].name))
			continue;
		if (is_revision(*found, i)) {
			*found = entries[i];
			return;
		}
		is_revised |= version >= functions[i].version && entry_lists[0][i]; /* a wait counts nothing */
	}
	if (is_revised)
		SAY_ONCE("the driver layer does not know %s of CUDA %d.%d, so it may miscount managed memory", name,
			 version / 1000, version % 1000 / 10);
}
