/* Its own library is too old to have the function, so without a preload it stops with a symbol lookup error. */
#include <stdio.h>

const char *preload_name(void);

int main(void)
{
	printf("found %s\n", preload_name());
	return 0;
}
