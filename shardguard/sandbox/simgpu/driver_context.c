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

CUresult (*interference)(const char *call);

/* `hook` runs first in the calls about contexts and memory. Its answer, unless 0, is the call's. */
API void simgpu_interfere(CUresult (*hook)(const char *call))
{
	interference = hook;
}

static CUresult retain(CUcontext context, CUdevice device)
{
	CUresult result = CUDA_SUCCESS;
	pthread_mutex_lock(&mutex);
	if (context->users) {
		context->users++;
	} else if (card_take(card_of(device), machine()->context_bytes)) {
		*context = (struct context){.device = device, .users = 1};
		live_contexts[device]++;
		card_list_process(card_of(device), true);
	} else {
		result = CUDA_ERROR_OUT_OF_MEMORY;
	}
	pthread_mutex_unlock(&mutex);
	return result;
}

static CUresult release(CUcontext context, bool every_user)
{
	pthread_mutex_lock(&mutex);
	bool was_active = context->users > 0;
	if (was_active && (every_user || !--context->users)) {
		context->users = 0;
		free_memory_of(context);
		card_give(card_of(context->device), machine()->context_bytes);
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
