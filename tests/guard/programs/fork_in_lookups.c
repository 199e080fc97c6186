/* One thread looks up symbols while another forks children that load a library. Exits with 1 if a child hangs. */
#include <dlfcn.h>
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

static void *look_up(void *name)
{
	while (dlsym(dlopen(NULL, RTLD_LAZY), name))
		;
	_exit(2);
}

int main(void)
{
	pthread_t thread;
	int status = pthread_create(&thread, NULL, look_up, "puts");
	for (int i = 0; i < 200 && !status; i++) {
		usleep(200);
		if (!fork()) {
			alarm(30);
			_exit(!dlopen("libm.so.6", RTLD_NOW));
		}
		wait(&status);
	}
	_exit(status != 0);
}
