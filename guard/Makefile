# make OUT=/some/folder builds libshardguard.so there. It takes a C compiler, and no CUDA toolkit.
OUT ?= $(CURDIR)/../build/guard
CFLAGS ?= -O2 -g
# An installation clears this, so that a newer compiler's warning does not stop a site's build.
WERROR ?= -Werror

# These follow a packager's flags, because the library is loaded into every program of a job, also in
# containers with an older glibc or musl: it may use nothing that one of those lacks.
NEEDED = -std=gnu11 -Wall -Wextra $(WERROR) -D_GNU_SOURCE -Wp,-U_FORTIFY_SOURCE -fno-stack-protector -fno-lto \
	-fno-exceptions -fPIC -fno-plt -fvisibility=hidden -ftls-model=initial-exec
LINK = -shared -Wl,-soname,libshardguard.so,--as-needed,-z,relro,-z,now,-z,nodelete,-z,noexecstack
# Every program of a job maps the library, and two segments take fewer system calls and page faults than four.
LINK += -Wl,-z,noseparate-code
# Each of these makes the loader demand a newer glibc. A linker that was given one knows its opposite.
NEWER = pack-relative-relocs mark-plt
OPPOSITES = $(foreach option,$(NEWER),$(if $(findstring $(option),$(CC) $(CFLAGS) $(LDFLAGS)),-Xlinker -zno$(option)))

# One translation unit, so that any compiler can inline an allocation's whole path.
SOURCES = $(addprefix -include ,$(sort $(wildcard *.c))) -x c /dev/null -x none

.DELETE_ON_ERROR:
$(OUT)/libshardguard.so: $(wildcard *.c *.h) Makefile
	mkdir -p '$(OUT)'
	$(CC) $(CPPFLAGS) $(CFLAGS) $(NEEDED) $(SOURCES) $(LDFLAGS) $(LINK) $(OPPOSITES) -o '$@'
	@! grep -aoE 'GLIBC_(ABI_[A-Z0-9_]+|2\.(1[89]|[2-9][0-9]))' '$@' || { echo "these flags make libshardguard.so \
	need the glibc version above, so it would stop every program in an older container" >&2; exit 1; }
