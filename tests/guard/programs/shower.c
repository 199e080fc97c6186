/* Prints what it sees of its environment, what the kernel gave it, and what getenv says of the one it is asked for. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

int main(int count, char **words)
{
	for (char **variable = environ; *variable; variable++)
		printf("seen %s%c", *variable, 0);
	for (char **variable = words + count + 1; *variable; variable++)
		printf("given %s%c", *variable, 0);
	if (getenv(words[1]))
		printf("asked %s=%s%c", words[1], getenv(words[1]), 0);
	return 7;
}
