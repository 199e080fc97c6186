/* `indirect WAY` takes about 6000 MiB by a way that is no plain allocation, and says whether it was refused.
 * `indirect nothing` only runs a kernel, for the profilers and the debugger. */
#include <cstdio>
#include <cstdlib>
#include <string>
#include <unistd.h>

const size_t MIB = 1 << 20, TOO_MUCH = 6000 * MIB, PIECES = 30;

static void finish(const char *word, const char *what, int status)
{
	sleep(1); /* for the memory to be read from outside */
	printf("%s: %s\n", word, what);
	exit(status);
}

/* A heap that does not fit gives the second of these errors. */
static void check(cudaError_t error)
{
	bool is_full = error == cudaErrorMemoryAllocation || error == cudaErrorLaunchOutOfResources;
	if (error)
		finish(is_full ? "refused" : "failed", cudaGetErrorName(error), 1);
}

__global__ void answer(int *out)
{
	*out = 42;
}

template <int words> __global__ void with_frame(int *out, int count)
{
	volatile int frame[words];
	for (int i = 0; i <= count; i++)
		frame[i * 7 % words] = i;
	*out = frame[count * 7 % words];
}

__global__ void with_heap(void **out)
{
	*out = malloc(64);
}

/* The driver takes a frame for each thread that the GPU can hold, so a smaller GPU needs a larger frame. */
static void large_frame(int *out)
{
	int processors, threads;
	check(cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, 0));
	check(cudaDeviceGetAttribute(&threads, cudaDevAttrMaxThreadsPerMultiProcessor, 0));
	size_t words = 4400 * MIB / sizeof(int) / processors / threads;
	if (words <= 5600)
		with_frame<5600><<<1, 1>>>(out, 9);
	else if (words <= 8400)
		with_frame<8400><<<1, 1>>>(out, 9);
	else if (words <= 12600)
		with_frame<12600><<<1, 1>>>(out, 9);
	else if (words <= 18900)
		with_frame<18900><<<1, 1>>>(out, 9);
	else
		with_frame<28400><<<1, 1>>>(out, 9);
}

static cudaGraph_t graph_with_node()
{
	cudaGraph_t graph;
	cudaGraphNode_t node;
	cudaMemAllocNodeParams wanted = {};
	wanted.poolProps.allocType = cudaMemAllocationTypePinned;
	wanted.poolProps.location.type = cudaMemLocationTypeDevice;
	wanted.bytesize = TOO_MUCH;
	check(cudaGraphCreate(&graph, 0));
	check(cudaGraphAddMemAllocNode(&node, graph, nullptr, 0, &wanted));
	return graph;
}

static cudaGraph_t captured_graph(cudaStream_t stream)
{
	cudaGraph_t graph;
	void *piece;
	check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
	for (size_t i = 0; i < PIECES; i++)
		check(cudaMallocAsync(&piece, TOO_MUCH / PIECES, stream));
	check(cudaStreamEndCapture(stream, &graph));
	return graph;
}

int main(int, char **arguments)
{
	std::string way = arguments[1];
	int *out;
	cudaStream_t stream;
	if (cudaError_t error = cudaMalloc(&out, 8)) /* what fits must not be refused */
		finish("failed", cudaGetErrorName(error), 1);
	check(cudaStreamCreate(&stream));
	if (way == "frame") {
		large_frame(out);
	} else if (way == "heap") {
		check(cudaDeviceSetLimit(cudaLimitMallocHeapSize, TOO_MUCH));
		with_heap<<<1, 1>>>((void **)out);
	} else if (way == "node" || way == "captured") {
		cudaGraphExec_t executable;
		cudaGraph_t graph = way == "node" ? graph_with_node() : captured_graph(stream);
		check(cudaGraphInstantiateWithFlags(&executable, graph, 0));
		check(cudaGraphLaunch(executable, stream));
	} else {
		answer<<<1, 1>>>(out);
	}
	check(cudaGetLastError());
	check(cudaDeviceSynchronize());
	finish("done", "no error", 0);
}
