/* The simulated libcudart, built for CUDART_MAJOR 12 or 13. Like NVIDIA's it opens the driver, makes one dlsym,
 * and finds everything else through cuGetProcAddress. The two APIs number their errors alike. */
#include <dlfcn.h>
#include <pthread.h>
#include <string.h>

#include "driver.h"

enum { INSUFFICIENT_DRIVER = 35, NOT_READY = 600 };
typedef int (*lookup_function)(const char *name, void **function, int version, uint64_t flags, int *status);

static lookup_function lookup;
static __thread int chosen_device, last_error;

static void open_driver(void)
{
	void *driver = dlopen("libcuda.so.1", RTLD_NOW);
	lookup_function first = driver ? (lookup_function)dlsym(driver, "cuGetProcAddress_v2") : NULL;
	if (first)
		first("cuGetProcAddress", (void **)&lookup, 12000, 0, NULL);
}

static bool have_driver(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	pthread_once(&once, open_driver);
	return lookup;
}

static void *find(const char *name)
{
	void *function = NULL;
	if (have_driver())
		lookup(name, &function, 12000, 0, NULL);
	return function;
}

static int note(int error)
{
	if (error && error != NOT_READY)
		last_error = error;
	return error;
}

/* No driver call that is made here takes more than four arguments, all of them integers or pointers. */
typedef uintptr_t word;
#define WORDS(a, b, c, d) (word)(a), (word)(b), (word)(c), (word)(d)
#define DRIVER(...) DRIVER_(__VA_ARGS__, 0, 0, 0, 0)
#define DRIVER_(name, a, b, c, d, ...)                                                                  \
	({                                                                                              \
		static int (*_Atomic function)(word, word, word, word);                                 \
		if (!function)                                                                          \
			function = find(#name);                                                         \
		note(function ? function(WORDS(a, b, c, d)) : INSUFFICIENT_DRIVER);                     \
	})

/* False once the primary context has been reset. */
static bool is_active(int device)
{
	int flags, active = 0;
	DRIVER(cuDevicePrimaryCtxGetState, device, &flags, &active);
	return active;
}

static int use_device(int device)
{
	static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
	static CUcontext primaries[MAX_CARDS];
	TRY(DRIVER(cuInit, 0));
	TRY(DRIVER(cuDeviceGet, &device, device));
	pthread_mutex_lock(&mutex);
	bool ready = primaries[device] && is_active(device);
	int error = ready ? 0 : DRIVER(cuDevicePrimaryCtxRetain, &primaries[device], device);
	pthread_mutex_unlock(&mutex);
	TRY(error);
	chosen_device = device;
	return DRIVER(cuCtxSetCurrent, primaries[device]);
}

static int need_context(void)
{
	CUcontext context = NULL;
	TRY(DRIVER(cuInit, 0));
	TRY(DRIVER(cuCtxGetCurrent, &context));
	return context ? 0 : use_device(chosen_device);
}

static int need_driver(void)
{
	return DRIVER(cuInit, 0);
}

/* A runtime call whose arguments are the driver call's. */
#define FORWARDS(name, driver_name, prepare)                \
	API int name(word a, word b, word c, word d)        \
	{                                                   \
		TRY(prepare());                             \
		return DRIVER(driver_name, a, b, c, d);     \
	}

FORWARDS(cudaDeviceCanAccessPeer, cuDeviceCanAccessPeer, need_driver)
FORWARDS(cudaDeviceGetAttribute, cuDeviceGetAttribute, need_driver)
FORWARDS(cudaDeviceGetDefaultMemPool, cuDeviceGetDefaultMemPool, need_driver)
FORWARDS(cudaDeviceGetMemPool, cuDeviceGetMemPool, need_driver)
FORWARDS(cudaDeviceGetPCIBusId, cuDeviceGetPCIBusId, need_driver)
FORWARDS(cudaDeviceGetStreamPriorityRange, cuCtxGetStreamPriorityRange, need_context)
FORWARDS(cudaDeviceSynchronize, cuCtxSynchronize, need_context)
FORWARDS(cudaDriverGetVersion, cuDriverGetVersion, need_driver)
FORWARDS(cudaEventCreateWithFlags, cuEventCreate, need_context)
FORWARDS(cudaEventSynchronize, cuEventSynchronize, need_context)
FORWARDS(cudaFree, cuMemFree, need_context)
FORWARDS(cudaFreeAsync, cuMemFreeAsync, need_context)
FORWARDS(cudaFreeHost, cuMemFreeHost, need_context)
FORWARDS(cudaHostAlloc, cuMemHostAlloc, need_context)
FORWARDS(cudaMalloc, cuMemAlloc, need_context)
FORWARDS(cudaMallocAsync, cuMemAllocAsync, need_context)
FORWARDS(cudaMallocHost, cuMemAllocHost, need_context)
FORWARDS(cudaMallocManaged, cuMemAllocManaged, need_context)
FORWARDS(cudaMemGetInfo, cuMemGetInfo, need_context)
FORWARDS(cudaMemPoolGetAttribute, cuMemPoolGetAttribute, need_driver)
FORWARDS(cudaMemPoolSetAttribute, cuMemPoolSetAttribute, need_driver)
FORWARDS(cudaMemPoolTrimTo, cuMemPoolTrimTo, need_driver)
FORWARDS(cudaMemcpy, cuMemcpy, need_context)
FORWARDS(cudaMemcpyAsync, cuMemcpy, need_context)
FORWARDS(cudaMemset, cuMemsetD8, need_context)
FORWARDS(cudaMemsetAsync, cuMemsetD8, need_context)
FORWARDS(cudaStreamCreateWithFlags, cuStreamCreate, need_context)
FORWARDS(cudaStreamCreateWithPriority, cuStreamCreateWithPriority, need_context)
FORWARDS(cudaStreamIsCapturing, cuStreamIsCapturing, need_context)
FORWARDS(cudaStreamSynchronize, cuStreamSynchronize, need_context)

/* Calls with nothing to do here but create the context, as the real ones would. */
#define NEEDS_CONTEXT(name)            \
	API int name(void)             \
	{                              \
		return need_context(); \
	}

NEEDS_CONTEXT(cudaEventDestroy)
NEEDS_CONTEXT(cudaEventQuery)
NEEDS_CONTEXT(cudaEventRecord)
NEEDS_CONTEXT(cudaEventRecordWithFlags)
NEEDS_CONTEXT(cudaFuncGetAttributes)
NEEDS_CONTEXT(cudaFuncSetAttribute)
NEEDS_CONTEXT(cudaLaunchKernel)
NEEDS_CONTEXT(cudaLaunchKernelExC)
NEEDS_CONTEXT(cudaMemcpy2DAsync)
NEEDS_CONTEXT(cudaStreamDestroy)
NEEDS_CONTEXT(cudaStreamQuery)
NEEDS_CONTEXT(cudaStreamWaitEvent)

/* What nvcc's generated code calls. Kernels are not simulated. */
#define IGNORES(name)       \
	API word name(void) \
	{                   \
		return 0;   \
	}

IGNORES(__cudaGetKernel)
IGNORES(__cudaLaunchKernel)
IGNORES(__cudaPopCallConfiguration)
IGNORES(__cudaPushCallConfiguration)
IGNORES(__cudaRegisterFatBinary)
IGNORES(__cudaRegisterFatBinaryEnd)
IGNORES(__cudaRegisterFunction)
IGNORES(__cudaRegisterVar)
IGNORES(__cudaUnregisterFatBinary)
IGNORES(cudaThreadExchangeStreamCaptureMode)

API int cudaGetDeviceCount(int *count)
{
	*count = 0;
	TRY(need_driver());
	return DRIVER(cuDeviceGetCount, count);
}

API int cudaSetDevice(int device)
{
	return use_device(device);
}

API int cudaGetDevice(int *device)
{
	CUcontext context = NULL;
	TRY(need_driver());
	TRY(DRIVER(cuCtxGetCurrent, &context));
	*device = chosen_device;
	return context ? DRIVER(cuCtxGetDevice, device) : 0;
}

/* PyTorch's random number generator asks this. Only the status is given, so the capture has no id or graph. */
API int cudaStreamGetCaptureInfo(word stream, int *status)
{
	return cudaStreamIsCapturing(stream, (word)status, 0, 0);
}
ALIAS(cudaStreamGetCaptureInfo_v2, cudaStreamGetCaptureInfo);

API int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks)
{
	*blocks = 1;
	return need_context();
}

API int cudaRuntimeGetVersion(int *version)
{
	*version = CUDART_MAJOR * 1000;
	return 0;
}

API int cudaPeekAtLastError(void)
{
	return last_error;
}

API int cudaGetLastError(void)
{
	int error = last_error;
	last_error = 0;
	return error;
}

API const char *cudaGetErrorString(int error)
{
	const char *text = NULL;
	int (*describe)(int, const char **) = find("cuGetErrorString");
	return describe && !describe(error, &text) ? text : "unrecognized error code";
}

API const char *cudaGetErrorName(int error)
{
	return error == CUDA_ERROR_OUT_OF_MEMORY ? "cudaErrorMemoryAllocation" : "cudaErrorUnknown";
}

API int cudaGetDriverEntryPointByVersion(const char *name, void **function, int version, word flags, int *status)
{
	return note(have_driver() ? lookup(name, function, version, flags, status) : INSUFFICIENT_DRIVER);
}

API int cudaGetDriverEntryPoint(const char *name, void **function, word flags, int *status)
{
	return cudaGetDriverEntryPointByVersion(name, function, CUDART_MAJOR * 1000, flags, status);
}

/* Offsets in cudaDeviceProp. CUDA 13 dropped some of its fields. */
#define SINCE_13(before, after) (CUDART_MAJOR < 13 ? before : after)
enum { NAME = 0, UUID = 256, TOTAL_MEMORY = 288, PROPERTIES_SIZE = SINCE_13(1032, 1008) };
static const struct {
	int offset, attribute;
} properties[] = {
	{296, 8}, /* sharedMemPerBlock */
	{308, 10}, /* warpSize */
	{320, 1}, /* maxThreadsPerBlock */
	{336, 5}, /* maxGridSize[0] */
	{360, 75}, /* major */
	{SINCE_13(388, 384), 16}, /* multiProcessorCount */
	{SINCE_13(584, 568), 33}, /* pciBusID */
	{SINCE_13(624, 604), 39}, /* maxThreadsPerMultiProcessor */
	{SINCE_13(696, 672), 97}, /* sharedMemPerBlockOptin */
};

API int cudaGetDeviceProperties(char *record, int device)
{
	TRY(need_driver());
	memset(record, 0, PROPERTIES_SIZE);
	TRY(DRIVER(cuDeviceGetName, record + NAME, UUID - NAME, device));
	TRY(DRIVER(cuDeviceGetUuid, record + UUID, device));
	for (size_t i = 0; i < sizeof properties / sizeof *properties; i++)
		TRY(DRIVER(cuDeviceGetAttribute, record + properties[i].offset, properties[i].attribute, device));
	return DRIVER(cuDeviceTotalMem, record + TOTAL_MEMORY, device);
}
ALIAS(cudaGetDeviceProperties_v2, cudaGetDeviceProperties);
