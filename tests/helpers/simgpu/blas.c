/* The simulated cuBLAS and cuBLASLt. Like a kernel, a product does nothing: stand_ins.py makes every function that
 * is not here succeed. These are the ones whose results their callers read. */
#include <string.h>

#include "driver.h"

#define MAKES_HANDLE(name)          \
	API int name(void **handle) \
	{                           \
		static char object; \
		*handle = &object;  \
		return 0;           \
	}

MAKES_HANDLE(cublasLtCreate)
MAKES_HANDLE(cublasLtMatmulDescCreate)
MAKES_HANDLE(cublasLtMatmulPreferenceCreate)
MAKES_HANDLE(cublasLtMatrixLayoutCreate)

enum { HEURISTIC_SIZE = 96 };

/* One algorithm, which needs no workspace. */
API int cublasLtMatmulAlgoGetHeuristic(void *handle UNUSED, void *product UNUSED, void *a UNUSED, void *b UNUSED,
				       void *c UNUSED, void *d UNUSED, void *preference UNUSED, int most UNUSED,
				       void *results, int *count)
{
	memset(results, 0, HEURISTIC_SIZE);
	*count = 1;
	return 0;
}
