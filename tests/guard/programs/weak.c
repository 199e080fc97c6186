/* A program that uses CUDA only if it was loaded, which it learns from a weak reference to PROBED. */
#include <stdio.h>

__attribute__((weak)) int PROBED(void), cuInit(unsigned flags);

int main(void)
{
	puts(PROBED && !cuInit(0) ? "GPU" : "CPU");
	return 0;
}
