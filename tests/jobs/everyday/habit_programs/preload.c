/* A user's own preload. It is built twice, as libown.so and libother.so. */
const char *preload_name(void)
{
	return NAME;
}
