/* Prints the median microseconds of CUDA calls. Its argument is when it was started, in ns since the epoch. */
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cuda_runtime.h>
#include <vector>

using Microseconds = std::chrono::duration<double, std::micro>;

const size_t MIB = 1 << 20, ROUNDS = 21;

static void check(cudaError_t error)
{
	if (error) {
		fprintf(stderr, "%s\n", cudaGetErrorName(error));
		exit(1);
	}
}

__global__ void nothing()
{
}

template <class Call> static void measure(const char *name, int repeats, Call call)
{
	std::vector<double> rounds;
	while (rounds.size() < ROUNDS) {
		auto start = std::chrono::steady_clock::now();
		for (int i = 0; i < repeats; i++)
			call();
		rounds.push_back(Microseconds(std::chrono::steady_clock::now() - start).count() / repeats);
		check(cudaDeviceSynchronize());
	}
	std::sort(rounds.begin(), rounds.end());
	printf("%s: %f\n", name, rounds[ROUNDS / 2]);
}

int main(int, char **arguments)
{
	void *kept, *piece;
	size_t available, total;
	cudaStream_t stream;
	check(cudaMalloc(&kept, 512)); /* it makes the context, and small blocks then share its page */
	auto since = std::chrono::system_clock::now().time_since_epoch() - std::chrono::nanoseconds(atoll(arguments[1]));
	printf("A program's start: %f\n", Microseconds(since).count());
	check(cudaStreamCreate(&stream));
	measure("cudaMemGetInfo", 20, [&] { check(cudaMemGetInfo(&available, &total)); });
	measure("cudaMalloc and free, 4 kB", 100, [&] {
		check(cudaMalloc(&piece, 4096));
		check(cudaFree(piece));
	});
	measure("cudaMalloc and free, 256 MiB", 2, [&] {
		check(cudaMalloc(&piece, 256 * MIB));
		check(cudaFree(piece));
	});
	measure("cudaMallocAsync and free, 1 MiB", 200, [&] {
		check(cudaMallocAsync(&piece, MIB, stream));
		check(cudaFreeAsync(piece, stream));
	});
	measure("A launch and its wait", 100, [&] {
		nothing<<<1, 1, 0, stream>>>();
		check(cudaStreamSynchronize(stream));
	});
	check(cudaGetLastError());
}
