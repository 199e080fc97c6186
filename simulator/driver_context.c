/* Contexts: the primary one of each device, created ones, and each thread's stack of them. */
#include <pthread.h>
#include <stdlib.h>

#include "driver.h"

enum { STACK_DEPTH = 64 };

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static struct context primaries[MAX_CARDS];
static int live_contexts[MAX_CARDS];
static __thread CUcontext stack[STACK_DEPTH];
static __thread int depth;

/* `hook` runs first in the calls about contexts and memory. Its answer, unless 0, is the call's.
 * The kernel driver asks it too, as "kernel allocates" and "kernel frees", and takes the answer for an errno. */
API void simgpu_interfere(int (*hook)(const char *call))
{
	interference = hook;
}

/* An H200's context asks for these, in this order, and then for its threads' stacks. 0 stands for a channel group. */
static const uint64_t first_requests[] = {4325376, PAGE, PAGE, PAGE, 0,	   PAGE, 0,    0,    0,	       PAGE,
					  PAGE,	   PAGE, PAGE, PAGE, PAGE, PAGE, PAGE, PAGE, 72116352, PAGE};
enum { FIRST_GROUP = 4 }; /* the one that gets a time slice */
enum { FIRST_BYTES = 104 << 20, STACK_SLACK = 3 << 19, USUAL_STACK = 1024, THREADS = 132 * 2048 };

static bool is_whole(void)
{
	return machine()->context_bytes > FIRST_BYTES;
}

/* The stacks make up the rest of the context's size. The old ones are freed before the new are asked for. */
static bool resize_stack(CUcontext context, uint64_t per_thread)
{
	uint64_t usual = machine()->context_bytes - (is_whole() ? FIRST_BYTES + STACK_SLACK : 0);
	uint64_t more = per_thread > USUAL_STACK ? (per_thread - USUAL_STACK) * THREADS : 0;
	free_handle(card_of(context->device), context->stack);
	return (context->stack = take_memory(context->device, usual + more));
}

static void free_own_memory(CUcontext context)
{
	int card = card_of(context->device);
	for (size_t i = 0; i < sizeof context->handles / sizeof *context->handles; i++)
		free_handle(card, context->handles[i]);
	free_handle(card, context->stack);
	free_handle(card, context->heap);
}

static bool start_context(CUcontext context)
{
	for (size_t i = 0; i < sizeof first_requests / sizeof *first_requests; i++) {
		uint64_t bytes = first_requests[i];
		if (bytes ? !is_whole() : !machine()->channel_bytes)
			continue;
		context->handles[i] =
			bytes ? take_memory(context->device, bytes) : ask_for_channels(card_of(context->device));
		if (!context->handles[i])
			return false;
	}
	if (context->handles[FIRST_GROUP])
		ask_for_slice(card_of(context->device), context->handles[FIRST_GROUP]);
	return resize_stack(context, USUAL_STACK);
}

static CUresult retain(CUcontext context, CUdevice device)
{
	pthread_mutex_lock(&mutex);
	struct context made = {.device = device, .users = 1};
	bool exists = context->users, is_made = !exists && start_context(&made);
	if (exists) {
		context->users++;
	} else if (is_made) {
		*context = made;
		live_contexts[device]++;
		card_list_process(card_of(device), true);
	} else {
		free_own_memory(&made);
	}
	pthread_mutex_unlock(&mutex);
	return exists || is_made ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

static CUresult release(CUcontext context, bool every_user)
{
	pthread_mutex_lock(&mutex);
	bool was_active = context->users > 0;
	if (was_active && (every_user || !--context->users)) {
		context->users = 0;
		free_memory_of(context);
		free_own_memory(context);
		card_list_process(card_of(context->device), --live_contexts[context->device] > 0);
	}
	pthread_mutex_unlock(&mutex);
	return was_active ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult current_context(CUcontext *context)
{
	TRY(check_started());
	if (!depth)
		return CUDA_ERROR_INVALID_CONTEXT;
	*context = stack[depth - 1];
	return CUDA_SUCCESS;
}

API CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device)
{
	ENTER();
	TRY(check_device(device));
	TRY(retain(&primaries[device], device));
	*context = &primaries[device];
	return CUDA_SUCCESS;
}

API CUresult cuDevicePrimaryCtxRelease_v2(CUdevice device)
{
	ENTER();
	TRY(check_device(device));
	return release(&primaries[device], false);
}

API CUresult cuDevicePrimaryCtxReset_v2(CUdevice device)
{
	ENTER();
	TRY(check_device(device));
	release(&primaries[device], true);
	return CUDA_SUCCESS;
}

API CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active)
{
	ENTER();
	TRY(check_device(device));
	pthread_mutex_lock(&mutex);
	*flags = 0;
	*active = primaries[device].users > 0;
	pthread_mutex_unlock(&mutex);
	return CUDA_SUCCESS;
}

API CUresult cuCtxPushCurrent_v2(CUcontext context)
{
	TRY(check_started());
	if (!context || depth == STACK_DEPTH)
		return CUDA_ERROR_INVALID_VALUE;
	stack[depth++] = context;
	return CUDA_SUCCESS;
}

API CUresult cuCtxPopCurrent_v2(CUcontext *context)
{
	CUcontext top;
	TRY(current_context(&top));
	depth--;
	if (context)
		*context = top;
	return CUDA_SUCCESS;
}

API CUresult cuCtxSetCurrent(CUcontext context)
{
	TRY(check_started());
	depth -= depth > 0;
	return context ? cuCtxPushCurrent_v2(context) : CUDA_SUCCESS;
}

API CUresult cuCtxGetCurrent(CUcontext *context)
{
	ENTER();
	TRY(check_started());
	*context = depth ? stack[depth - 1] : NULL;
	return CUDA_SUCCESS;
}

API CUresult cuCtxGetDevice(CUdevice *device)
{
	ENTER();
	CUcontext context;
	TRY(current_context(&context));
	*device = context->device;
	return CUDA_SUCCESS;
}

API CUresult cuCtxSetLimit(int limit, size_t bytes)
{
	enum { STACK_SIZE = 0, MALLOC_HEAP_SIZE = 2 };
	CUcontext context;
	TRY(current_context(&context));
	if (limit == MALLOC_HEAP_SIZE)
		context->heap_bytes = bytes;
	return limit != STACK_SIZE || resize_stack(context, bytes) ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

/* A kernel does nothing, but the first one gets the heap that was set. */
API CUresult cuLaunchKernel(void)
{
	CUcontext context = depth ? stack[depth - 1] : NULL;
	if (!context || !context->heap_bytes || context->heap)
		return CUDA_SUCCESS;
	context->heap = take_memory(context->device, context->heap_bytes);
	return context->heap ? CUDA_SUCCESS : CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES;
}

API CUresult cuCtxCreate_v2(CUcontext *created, unsigned flags UNUSED, CUdevice device)
{
	ENTER();
	TRY(check_device(device));
	CUcontext context = calloc(1, sizeof *context);
	CUresult result = retain(context, device);
	if (result != CUDA_SUCCESS) {
		free(context);
		return result;
	}
	*created = context;
	return cuCtxPushCurrent_v2(context);
}

API CUresult cuCtxDestroy_v2(CUcontext context)
{
	ENTER();
	TRY(check_started());
	if (!context)
		return CUDA_ERROR_INVALID_VALUE;
	TRY(release(context, true));
	depth -= depth && stack[depth - 1] == context;
	free(context);
	return CUDA_SUCCESS;
}

API CUresult cuCtxAttach(CUcontext *context, unsigned flags UNUSED)
{
	TRY(current_context(context));
	return retain(*context, (*context)->device);
}

API CUresult cuCtxDetach(CUcontext context)
{
	return context && context->users > 1 ? release(context, false) : cuCtxDestroy_v2(context);
}

API CUresult cuCtxCreate_v3(CUcontext *created, void *affinity UNUSED, int count UNUSED, unsigned flags,
			    CUdevice device)
{
	return cuCtxCreate_v2(created, flags, device);
}

API CUresult cuCtxCreate_v4(CUcontext *created, void *parameters UNUSED, unsigned flags, CUdevice device)
{
	return cuCtxCreate_v2(created, flags, device);
}

/* The first revisions. As in NVIDIA's driver, each has an address of its own. */
API CUresult cuCtxCreate(CUcontext *created, unsigned flags, CUdevice device)
{
	return cuCtxCreate_v2(created, flags, device);
}

API CUresult cuCtxDestroy(CUcontext context)
{
	return cuCtxDestroy_v2(context);
}

API CUresult cuDevicePrimaryCtxRelease(CUdevice device)
{
	return cuDevicePrimaryCtxRelease_v2(device);
}

API CUresult cuDevicePrimaryCtxReset(CUdevice device)
{
	return cuDevicePrimaryCtxReset_v2(device);
}
