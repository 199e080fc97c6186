# make OUT=/some/folder builds libshardguard.so there. It takes a C compiler, and no CUDA toolkit.
OUT ?= $(CURDIR)/../build/guard
CFLAGS ?= -O2 -g
# An installation clears this, so that a newer compiler's warning does not stop a site's build.
WERROR ?= -Werror

# These follow a packager's flags, because the library is loaded into every program of a job, also in
# containers with an older glibc or musl: it may use nothing that one of those lacks.
NEEDED = -std=gnu11 -Wall -Wextra $(WERROR) -D_GNU_SOURCE -U_FORTIFY_SOURCE -fno-stack-protector -fno-lto \
	-fPIC -fno-plt -fvisibility=hidden -ftls-model=initial-exec
LINK = -shared -Wl,-soname,libshardguard.so,--as-needed,-z,relro,-z,now,-z,nodelete,-z,noexecstack

# One translation unit, so that any compiler can inline an allocation's whole path.
SOURCES = $(addprefix -include ,$(sort $(wildcard *.c))) -x c /dev/null -x none

$(OUT)/libshardguard.so: $(wildcard *.c *.h) Makefile
	mkdir -p '$(OUT)'
	$(CC) $(CPPFLAGS) $(CFLAGS) $(NEEDED) $(SOURCES) $(LDFLAGS) $(LINK) -o '$@'
