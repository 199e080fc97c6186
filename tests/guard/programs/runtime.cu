/* A program on NVIDIA's own runtime, for a real GPU. It fills its budget in the way that its argument names,
 * checks a kernel's work in every piece, prints the MiB that it got, and holds them until its input ends.
 * With `totals` it only prints the GPU's size, as the runtime's two calls give it. */
#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

#define CHECK(call)                                                                       \
	do {                                                                              \
		if (cudaError_t error = (call)) {                                         \
			fprintf(stderr, "%s: %s\n", #call, cudaGetErrorString(error));    \
			exit(1);                                                          \
		}                                                                         \
	} while (0)

const size_t PIECE_MIB = 256, PIECE = PIECE_MIB << 20, COUNT = PIECE / sizeof(unsigned), MOST_PIECES = 32;

__device__ unsigned graph_result;

__global__ void number(unsigned *values, unsigned first)
{
	unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
	values[i] = first + i;
}

static void expect_last(const unsigned *value, unsigned first)
{
	unsigned last;
	CHECK(cudaMemcpy(&last, value, sizeof last, cudaMemcpyDefault));
	CHECK(last == first + COUNT - 1 ? cudaSuccess : cudaErrorAssert);
}

static size_t fill(bool async)
{
	std::vector<unsigned *> pieces;
	while (pieces.size() < MOST_PIECES) {
		unsigned *piece;
		cudaError_t result = async ? cudaMallocAsync(&piece, PIECE, 0) : cudaMalloc(&piece, PIECE);
		if (result == cudaErrorMemoryAllocation && cudaGetLastError())
			break;
		CHECK(result);
		number<<<COUNT / 256, 256>>>(piece, pieces.size());
		pieces.push_back(piece);
	}
	for (size_t i = 0; i < pieces.size(); i++)
		expect_last(pieces[i] + COUNT - 1, i);
	return pieces.size() * PIECE_MIB;
}

/* A graph that owns one piece. During its capture another stream uses a pool, which must not spoil it. */
static void run_graph()
{
	cudaStream_t stream, other;
	cudaGraph_t graph;
	cudaGraphExec_t executable;
	unsigned *piece, *result;
	CHECK(cudaGetSymbolAddress((void **)&result, graph_result));
	CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
	CHECK(cudaStreamCreateWithFlags(&other, cudaStreamNonBlocking));
	CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
	CHECK(cudaMallocAsync(&piece, PIECE, stream));
	number<<<COUNT / 256, 256, 0, stream>>>(piece, 7);
	CHECK(cudaMemcpyAsync(result, piece + COUNT - 1, sizeof *result, cudaMemcpyDefault, stream));
	CHECK(cudaFreeAsync(piece, stream));
	cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
	CHECK(cudaThreadExchangeStreamCaptureMode(&mode));
	CHECK(cudaMallocAsync(&piece, PIECE, other));
	CHECK(cudaFreeAsync(piece, other));
	CHECK(cudaThreadExchangeStreamCaptureMode(&mode));
	CHECK(cudaStreamEndCapture(stream, &graph));
	CHECK(cudaGraphInstantiate(&executable, graph, 0));
	CHECK(cudaGraphLaunch(executable, stream));
	CHECK(cudaDeviceSynchronize());
	expect_last(result, 7);
}

static int print_totals()
{
	cudaDeviceProp properties;
	size_t available, total;
	CHECK(cudaGetDeviceProperties(&properties, 0));
	CHECK(cudaMemGetInfo(&available, &total));
	printf("%zu %zu\n", properties.totalGlobalMem, total);
	return 0;
}

int main(int, char **arguments)
{
	std::string way = arguments[1];
	if (way == "totals")
		return print_totals();
	if (way == "reset") {
		fill(false);
		CHECK(cudaDeviceReset());
	} else if (way == "graph") {
		run_graph();
	}
	printf("%zu\n", fill(way == "async"));
	fflush(stdout);
	getchar();
}
