#!/bin/sh
# Checks shardguard on this machine's first GPU, which must be idle, within eight minutes. It needs NVIDIA's
# driver and cc, and uses the frameworks of the python3 on PATH. It writes only into its own folder; the
# results go to report/. `run --help` lists the flags.
set -eu
kit=$(cd "$(dirname "$0")" && pwd -P)
python=$kit/usr/bin/kit-python

refuse() {
	echo "shardguard: $1" >&2
	exit 1
}
"$python" -I -c '' || refuse "this machine's processor or glibc is not the kit's; make it on a system like this one"
command -v cc >/dev/null || refuse "the kit needs a C compiler, as cc"
[ -w "$kit" ] || refuse "the kit cannot write into its folder, $kit"

SHARDGUARD_KIT_PYTHON=$(command -v python3 || true)
export SHARDGUARD_KIT_PYTHON SHARDGUARD_KIT="$kit" SHARDGUARD_TEST_CACHE="$kit/cache" TMPDIR="$kit"
export PATH="$kit/usr/bin:$kit/usr/sbin:$PATH:/usr/local/cuda/bin" PYTHON="$python" PACKAGES=system
unset MAKEFLAGS DESTDIR SLURM_PREFIX
cd "$kit/source"
exec 9<"$kit/run"
flock -n 9 || refuse "this kit is already running"
# Every launch would otherwise compile the standard library, which jobs cannot write to.
"$python" -I -m compileall -qq -j0 "$kit/usr/lib" || true
exec "$python" -Es -m tests.hardware --report "$kit/report" "$@"
