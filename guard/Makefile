# make OUT=/some/folder builds libshardguard.so there. It takes a C compiler, and no CUDA toolkit.
OUT ?= $(CURDIR)/../build/guard
CFLAGS ?= -O2 -g

# These follow a packager's flags, because the library is loaded into every program of a job, also in
# containers with an older glibc or musl: it may use nothing that one of those lacks.
NEEDED = -std=gnu11 -Wall -Wextra -Werror -D_GNU_SOURCE -U_FORTIFY_SOURCE -fno-stack-protector -fno-lto \
	-fPIC -fvisibility=hidden -ftls-model=initial-exec
LINK = -shared -Wl,-soname,libshardguard.so,--as-needed,-z,relro,-z,now,-z,nodelete,-z,noexecstack

$(OUT)/libshardguard.so: $(wildcard *.c *.h) Makefile
	mkdir -p '$(OUT)'
	$(CC) $(CPPFLAGS) $(CFLAGS) $(NEEDED) $(wildcard *.c) $(LDFLAGS) $(LINK) -o '$@'
