"""The other ways to build and run the driver layer's tests."""

from tests.guard.toolchain import Toolchain
from tests.robustness.guard_toolchains import packages

# The probe ends by SIGKILL, and the library never calls malloc, so there are no leaks to look for.
ADDRESS = (("ASAN_OPTIONS", "detect_leaks=0"),)
THREAD = (("TSAN_OPTIONS", "halt_on_error=1 die_after_fork=0"),)


def old_cc():
    root = packages.glibc_2_17()
    loading = f"-Wl,--dynamic-linker={root}/lib64/ld-2.17.so,--disable-new-dtags,-rpath={root}/lib64"
    return ("cc", f"--sysroot={root}", f"-B{root}/usr/lib64", f"-L{root}/usr/lib64", loading)


def named(name):
    """Under glibc 2.17 and musl the library is this machine's own build, as it is in a container."""
    if name == "address":
        sanitizing = ("cc", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")
        return Toolchain(name, sanitizing, env=ADDRESS)
    if name == "thread":
        # Without address-space randomisation: newer kernels use more of it than this sanitizer allows for.
        return Toolchain(name, ("cc", "-fsanitize=thread"), wrapper=("/usr/bin/setarch", "-R"), env=THREAD)
    if name == "aarch64":
        emulator = ("/usr/bin/qemu-aarch64", "-L", "/usr/aarch64-linux-gnu")
        return Toolchain(name, ("aarch64-linux-gnu-gcc",), emulator=emulator)
    if name == "glibc-2.17":
        return Toolchain(name, (*old_cc(), "-DF_OFD_SETLK=37"), guard_cc=("cc",))
    return Toolchain(name, ("musl-gcc",), guard_cc=("cc",))


NAMES = ("address", "thread", "aarch64", "glibc-2.17", "musl")
