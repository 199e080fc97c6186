/* The plain allocation and its free are each compiled into one function, less what they seldom need. */
#ifndef GUARD_SPEED_H
#define GUARD_SPEED_H

#define HOT __attribute__((flatten))
#define COLD __attribute__((noinline))

#endif
