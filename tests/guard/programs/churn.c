/* Part of the probe: threads that take and give back memory of every kind at random. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>

enum { MAX_THREADS = 16, KEPT = 8, PAGE = 2 << 20, OUT_OF_MEMORY = 2 };
enum way { PLAIN, ASYNC, MAPPED, OWN_POOL, DESTROYED_POOL, WAYS };

typedef uint64_t word;
typedef int function(word, word, word, word, word);

static void *driver;

/* Each place looks its function up once, as the runtime does. */
#define CALL(name, ...) CALL_WITH_FIVE(name, __VA_ARGS__, 0, 0, 0, 0)
#define CALL_WITH_FIVE(name, a, b, c, d, e, ...)                               \
	({                                                                     \
		static function *_Atomic found;                                \
		function *known = found;                                       \
		if (!known)                                                    \
			found = known = (function *)dlsym(driver, #name);      \
		known((word)(a), (word)(b), (word)(c), (word)(d), (word)(e));  \
	})

struct worker {
	pthread_t thread;
	void *context;
	long rounds;
	size_t largest;
	unsigned seed;
	int ways_left_out, errors;
};

struct piece {
	word address, bytes;
	enum way way;
	word pool;
};

static int take(struct piece *piece, word stream)
{
	const int on_device_0[22] = {1, 0, 1, 0};
	word handle;
	int result;
	switch (piece->way) {
	case PLAIN:
		return CALL(cuMemAlloc_v2, &piece->address, piece->bytes);
	case ASYNC:
		return CALL(cuMemAllocAsync, &piece->address, piece->bytes, stream);
	case OWN_POOL:
	case DESTROYED_POOL:
		if ((result = CALL(cuMemPoolCreate, &handle, on_device_0)))
			return result;
		result = CALL(cuMemAllocFromPoolAsync, &piece->address, piece->bytes, handle, stream);
		piece->pool = piece->way == OWN_POOL && !result ? handle : 0;
		return piece->pool ? result : CALL(cuMemPoolDestroy, handle) ?: result;
	default:
		piece->bytes = (piece->bytes + PAGE - 1) / PAGE * PAGE;
		if ((result = CALL(cuMemCreate, &handle, piece->bytes, on_device_0)))
			return result;
		return CALL(cuMemAddressReserve, &piece->address, piece->bytes) ?:
		       CALL(cuMemMap, piece->address, piece->bytes, 0, handle) ?: CALL(cuMemRelease, handle);
	}
}

static int give(struct piece *piece, word stream)
{
	word address = piece->address;
	piece->address = 0;
	if (!address)
		return 0;
	if (piece->way == MAPPED)
		return CALL(cuMemUnmap, address, piece->bytes) ?: CALL(cuMemAddressFree, address, piece->bytes);
	if (piece->pool)
		return CALL(cuMemFreeAsync, address, stream) ?: CALL(cuStreamSynchronize, stream) ?:
		       CALL(cuMemPoolDestroy, piece->pool);
	return piece->way == PLAIN ? CALL(cuMemFree_v2, address) : CALL(cuMemFreeAsync, address, stream);
}

static void *work(void *argument)
{
	struct worker *worker = argument;
	struct piece pieces[KEPT] = {{0}};
	word stream = 0;
	size_t available, total;
	worker->errors += CALL(cuCtxSetCurrent, worker->context) || CALL(cuStreamCreate, &stream, 1);
	for (long round = 0; round != worker->rounds; round++) {
		struct piece *piece = &pieces[rand_r(&worker->seed) % KEPT];
		worker->errors += give(piece, stream) != 0;
		*piece = (struct piece){.bytes = 1 + rand_r(&worker->seed) % worker->largest};
		piece->way = rand_r(&worker->seed) % (WAYS - worker->ways_left_out);
		int result = take(piece, stream);
		worker->errors += result && result != OUT_OF_MEMORY;
		if (round % 16 == 0)
			worker->errors +=
				CALL(cuStreamSynchronize, stream) || CALL(cuMemGetInfo_v2, &available, &total);
	}
	for (int i = 0; i < KEPT; i++)
		worker->errors += give(&pieces[i], stream) != 0;
	worker->errors += CALL(cuStreamSynchronize, stream) != 0;
	return NULL;
}

/* Gives the number of errors other than refusals. With fewer than 0 rounds it never ends, and without a
 * context it waits for the budget to allow one. */
int churn(void *context, int threads, long rounds, size_t largest, unsigned seed, int ways_left_out)
{
	struct worker workers[MAX_THREADS];
	int errors = 0;
	driver = dlopen("libcuda.so.1", RTLD_NOW);
	while (!context && CALL(cuDevicePrimaryCtxRetain, &context, 0) == OUT_OF_MEMORY)
		;
	for (int i = 0; i < threads; i++) {
		workers[i] = (struct worker){0, context, rounds, largest, seed + i, ways_left_out, 0};
		pthread_create(&workers[i].thread, NULL, work, &workers[i]);
	}
	for (int i = 0; i < threads; i++) {
		pthread_join(workers[i].thread, NULL);
		errors += workers[i].errors;
	}
	return errors;
}
