/* A dynamic 32-bit program. It needs neither headers nor start files, so the 32-bit libc alone can link it. */
int puts(const char *text);
void exit(int status);

__attribute__((force_align_arg_pointer)) void _start(void)
{
	puts(sizeof(void *) == 4 ? "32 bits" : "not 32 bits");
	exit(0);
}
