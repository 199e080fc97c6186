/* How the simulated cuBLAS, cuDNN, cuSOLVER and cuFFT start. Built into each, with stand_ins.py's values: the
 * function CREATE takes MIB of a device's memory when it first runs there, or else answers FAILURE. */
#include <dlfcn.h>
#include <pthread.h>

#include "driver.h"

#define DRIVER(name, ...) ((CUresult(*)())dlsym(driver, #name))(__VA_ARGS__)

static CUresult load(void *driver)
{
	static CUdeviceptr loaded[MAX_CARDS];
	CUcontext context = NULL;
	CUdevice device = 0;
	TRY(DRIVER(cuInit, 0));
	TRY(DRIVER(cuCtxGetCurrent, &context));
	if (!context) {
		TRY(DRIVER(cuDevicePrimaryCtxRetain, &context, device));
		TRY(DRIVER(cuCtxSetCurrent, context));
	}
	TRY(DRIVER(cuCtxGetDevice, &device));
	return loaded[device] ? CUDA_SUCCESS : DRIVER(cuMemAlloc_v2, &loaded[device], (size_t)MIB << 20);
}

API int CREATE(HANDLE *handle)
{
	static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
	void *driver = dlopen("libcuda.so.1", RTLD_NOW);
	pthread_mutex_lock(&mutex);
	bool failed = !driver || load(driver);
	pthread_mutex_unlock(&mutex);
	*handle = !failed;
	return failed ? FAILURE : 0;
}
