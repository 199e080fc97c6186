/* For the benchmark: an ioctl that grants everything at once, for a card of 64 GiB that always has 32 GiB free.
 * The simulated kernel would drown what is measured. */
#include <stdint.h>

int instant_ioctl(int fd __attribute__((unused)), unsigned long request, uint32_t *call)
{
	if ((uint32_t)request != 0xc020462a)
		return 0;
	uint32_t *answer = ((uint32_t **)call)[2];
	if (call[2] == 0x2080014a) /* the UUID's length */
		answer[2] = 16;
	else if (call[2] == 0x20801303)
		answer[2] = 32 << 20, answer[4] = 64 << 20;
	return call[2] == 0x20801301;
}

extern __typeof__(instant_ioctl) ioctl __attribute__((alias("instant_ioctl")));
