/* Streams, synchronisation, and as much of graphs as owns memory: what a capture or a node allocates is
 * taken from the card at the graph's launch, and kept until it is trimmed. */
#include <pthread.h>
#include <stdlib.h>

#include "driver.h"

struct graph {
	CUdevice device;
	size_t bytes;
};

struct stream {
	struct stream *next;
	CUcontext context;
	struct graph *capture;
};

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static struct stream *streams;
static __thread struct stream per_thread;
static struct pieces graph_memory[MAX_CARDS];

/* NULL for the legacy stream, and for a handle that is not from here. */
static struct stream *find(CUstream handle)
{
	if (handle == PER_THREAD_DEFAULT_STREAM)
		return &per_thread;
	pthread_mutex_lock(&mutex);
	struct stream *stream = streams;
	while (stream && stream != handle)
		stream = stream->next;
	pthread_mutex_unlock(&mutex);
	return stream;
}

CUresult stream_context(CUstream handle, CUcontext *context)
{
	struct stream *stream = find(handle);
	if (!stream || !stream->context)
		return current_context(context);
	*context = stream->context;
	return CUDA_SUCCESS;
}

bool capture_allocation(CUstream handle, size_t bytes)
{
	struct stream *stream = find(handle);
	if (stream && stream->capture)
		stream->capture->bytes += bytes;
	return stream && stream->capture;
}

API CUresult cuStreamCreate(CUstream *handle, unsigned flags UNUSED)
{
	CUcontext context;
	TRY(current_context(&context));
	struct stream *stream = malloc(sizeof *stream);
	pthread_mutex_lock(&mutex);
	*stream = (struct stream){streams, context, NULL};
	*handle = streams = stream;
	pthread_mutex_unlock(&mutex);
	return CUDA_SUCCESS;
}

API CUresult cuStreamGetCtx(CUstream stream, CUcontext *context)
{
	ENTER();
	return stream_context(stream, context);
}

#define SYNCHRONIZES(name)               \
	API CUresult name(void)          \
	{                                \
		ENTER();                 \
		pools_synchronize();     \
		return CUDA_SUCCESS;     \
	}

SYNCHRONIZES(cuCtxSynchronize)
SYNCHRONIZES(cuCtxSynchronize_v2)
SYNCHRONIZES(cuEventSynchronize)
SYNCHRONIZES(cuStreamSynchronize)
SYNCHRONIZES(cuStreamSynchronize_ptsz)

API CUresult cuStreamIsCapturing(CUstream handle, int *status)
{
	ENTER();
	*status = capture_allocation(handle, 0);
	return CUDA_SUCCESS;
}

API CUresult cuThreadExchangeStreamCaptureMode(int *mode)
{
	static __thread int current;
	int earlier = current;
	current = *mode;
	*mode = earlier;
	return CUDA_SUCCESS;
}

API CUresult cuStreamBeginCapture_v2(CUstream handle, int mode UNUSED)
{
	CUcontext context;
	TRY(stream_context(handle, &context));
	struct stream *stream = find(handle);
	if (!stream || stream->capture)
		return CUDA_ERROR_INVALID_VALUE;
	stream->capture = malloc(sizeof *stream->capture);
	*stream->capture = (struct graph){context->device, 0};
	return CUDA_SUCCESS;
}

API CUresult cuStreamEndCapture(CUstream handle, struct graph **graph)
{
	struct stream *stream = find(handle);
	if (!stream || !stream->capture)
		return CUDA_ERROR_INVALID_VALUE;
	*graph = stream->capture;
	stream->capture = NULL;
	return CUDA_SUCCESS;
}

API CUresult cuGraphCreate(struct graph **graph, unsigned flags UNUSED)
{
	*graph = calloc(1, sizeof **graph);
	return CUDA_SUCCESS;
}

/* `wanted` is a CUDA_MEM_ALLOC_NODE_PARAMS. */
API CUresult cuGraphAddMemAllocNode(void **node, struct graph *graph, void *after UNUSED, size_t count UNUSED,
				    struct properties *wanted)
{
	enum { BYTESIZE = 104 };
	TRY(check_device(wanted->location.id));
	*graph = (struct graph){wanted->location.id, graph->bytes + AT(size_t, wanted, BYTESIZE)};
	*node = graph;
	return CUDA_SUCCESS;
}

API CUresult cuGraphInstantiateWithFlags(struct graph **executable, struct graph *graph, uint64_t flags UNUSED)
{
	*executable = graph;
	return CUDA_SUCCESS;
}

API CUresult cuGraphLaunch(struct graph *graph, CUstream stream UNUSED)
{
	pthread_mutex_lock(&mutex);
	struct pieces *held = &graph_memory[graph->device];
	bool fits = graph->bytes <= held->bytes || resize_pieces(held, graph->device, graph->bytes);
	pthread_mutex_unlock(&mutex);
	return fits ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

API CUresult cuDeviceGetGraphMemAttribute(CUdevice device, int attribute UNUSED, uint64_t *bytes)
{
	ENTER();
	TRY(check_device(device));
	pthread_mutex_lock(&mutex);
	*bytes = graph_memory[device].bytes;
	pthread_mutex_unlock(&mutex);
	return CUDA_SUCCESS;
}

API CUresult cuDeviceGraphMemTrim(CUdevice device)
{
	ENTER();
	TRY(check_device(device));
	pthread_mutex_lock(&mutex);
	resize_pieces(&graph_memory[device], device, 0);
	pthread_mutex_unlock(&mutex);
	return CUDA_SUCCESS;
}
