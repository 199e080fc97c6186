#!/bin/sh
# `make test SUITE=NAME`: installs what a suite needs, and runs it. PYTEST_FLAGS go to pytest.
set -eu
cd "$(dirname "$0")/.."

needs() { tools/setup.sh binutils procps strace "$@"; }
python=.venv/bin/python
pytest() { eval "$python -m pytest ${PYTEST_FLAGS:-} \"\$@\""; }
# The tests mostly wait for Slurm, so there are more workers than cores. A file's tests share a cluster.
parallel="--numprocesses=${WORKERS:-4} --dist=loadfile"
soak="tests.robustness.soak ${STEPS:-10000} ${SEED:-1}"

# shellcheck disable=SC2086
case ${1:-default} in
default)
	needs
	pytest $parallel --ignore=tests/site/monitor/test_prometheus.py
	;;
embedded) # the cluster tests again, with every step kept from the agent's warm policy
	needs
	export SHARDGUARD_TEST_EMBEDDED=1
	eval pytest $parallel "${EMBEDDED_TESTS:-tests/cluster --ignore=tests/cluster/test_agent.py}"
	;;
compat)
	needs git
	pytest tests/site/compat
	;;
frameworks)
	needs
	export SHARDGUARD_TEST_FRAMEWORKS="${FRAMEWORKS:-all}"
	pytest tests/jobs/frameworks
	;;
everyday)
	needs gdb valgrind fakeroot nodejs default-jdk-headless
	pytest tests/jobs/everyday
	;;
recipes)
	needs iproute2 ruby
	pytest --numprocesses="${WORKERS:-3}" --dist=worksteal tests/jobs/recipes
	;;
toolchains)
	needs gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user musl-tools
	pytest tests/robustness/guard_toolchains
	;;
prometheus) # unpacked, not installed, since the package would start a server on every address
	needs
	folder=${BUILD:-$PWD/build}/prometheus
	mkdir -p "$folder"
	[ -e "$folder/usr/bin/promtool" ] || (
		cd "$folder"
		apt-cache pkgnames promtool | xargs apt-get download -qq prometheus
		for deb in *.deb; do dpkg -x "$deb" .; done
	)
	PATH=$folder/usr/bin:$PATH
	pytest tests/site/monitor/test_prometheus.py
	;;
containers)
	needs
	pytest -rs tests/jobs/containers
	;;
login | vendors | acceptance)
	needs
	pytest -rs "tests/site/$1"
	;;
packages)
	needs debootstrap dpkg-dev git mandoc rpm systemd python3-cffi python3-rich python3-prometheus-client
	pytest -rs tests/site/packaging
	;;
matrix) # other Slurm releases: RELEASES, of Debian, and TESTS
	needs debootstrap
	PYTEST_FLAGS="${PYTEST_FLAGS:--q} $parallel" $python -m tests.helpers.matrix ${RELEASES:-}
	;;
accounting) # Slurm records GPU memory from 23.02, so this runs in the Debian 13 chroot
	needs debootstrap
	[ -n "${TESTS:-}" ] || pytest tests/site/accounting/test_notes.py # on the machine's own Slurm too
	TESTS=${TESTS:-tests/site/accounting} $python -m tests.helpers.matrix trixie
	;;
seeded) # JOBS generated jobs, from SEED
	needs
	pytest -s tests/robustness/seeded
	;;
gpu-kit) # the rehearsal, on a simulated GPU
	needs debootstrap git iproute2 patchelf
	pytest tests/site/gpu_kit
	;;
node)
	needs debootstrap e2fsprogs git qemu-system-x86
	pytest --exitfirst tests/site/node
	;;
ansible)
	needs debootstrap
	pytest --exitfirst tests/site/ansible
	;;
soak)
	needs
	$python -m $soak
	;;
soak-matrix)
	needs debootstrap
	MODULE=$soak $python -m tests.helpers.matrix ${RELEASES:-}
	;;
fuzz) # each of FUZZERS, for make's SECONDS
	needs clang libclang-rt-dev
	$python -m pip install --quiet atheris
	$python -m tests.robustness.fuzz "${FUZZ_SECONDS:-600}" ${FUZZERS:-}
	;;
*)
	echo "shardguard: there is no suite $1. The suites are:" >&2
	sed -n 's/^\([a-z][a-z |-]*\)).*/\1/p' tools/test.sh | tr -d '|' | xargs >&2
	exit 2
	;;
esac
