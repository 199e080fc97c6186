PREFIX ?= /usr/local
DESTDIR ?=
# The Python to embed, and the prefix of a Slurm whose srun is not on PATH. Both are found if left empty.
PYTHON ?=
SLURM_PREFIX ?=
# pip: bring the Python packages along. system: use the system's own, and no network.
PACKAGES ?= pip
BUILD ?= $(CURDIR)/build

SYSTEM_PYTHON := $(or $(PYTHON),$(shell for python in /usr/bin/python3 /usr/bin/python3.1[0-9] /usr/bin/python3.9; do \
	$$python -ISc 'import sys; sys.exit(sys.hexversion < 0x03090000)' 2>/dev/null && echo $$python && break; done),python3)
VENV := .venv/bin
PYTEST := $(VENV)/python -m pytest $(PYTEST_FLAGS)
INSTALLER := $(SYSTEM_PYTHON) -B -m shardguard.installer --work '$(BUILD)' --packages '$(PACKAGES)' \
	--python '$(PYTHON)' --slurm-prefix '$(SLURM_PREFIX)' $(if $(STRICT),--strict)

.PHONY: all install setup demo test lint test-frameworks test-toolchains test-prometheus test-matrix test-gpu
.PHONY: test-embedded test-everyday test-accounting bench soak fuzz clean

all:
	$(INSTALLER) --prefix '$(PREFIX)' --destdir '$(BUILD)/root'

install:
ifeq ($(if $(SUDO_USER),$(origin BUILD)),file)  # so as to leave nothing of root's in a user's checkout
	@work=$$(mktemp -d) && trap 'rm -rf "$$work"' EXIT && $(MAKE) -s install BUILD="$$work"
else
	@$(INSTALLER) --prefix '$(PREFIX)' --destdir '$(DESTDIR)'
endif

setup:
	@tools/setup.sh binutils procps strace

.venv/ready: pyproject.toml | setup
	@echo "shardguard: installing the Python packages of pyproject.toml into .venv"
	@$(SYSTEM_PYTHON) -m venv .venv
	@$(VENV)/pip install --quiet --editable '.[test,lint]'
	@touch $@

demo: .venv/ready
	@$(VENV)/shardguard demo

# The tests mostly wait for Slurm, so there are more workers than cores. A file's tests share a cluster.
WORKERS ?= 4
test: .venv/ready
	$(PYTEST) --numprocesses=$(WORKERS) --dist=loadfile --ignore=tests/monitor/test_prometheus.py

# The cluster tests again, with every step kept from the agent's warm policy.
EMBEDDED_TESTS ?= tests/cluster --ignore=tests/cluster/test_agent.py
test-embedded: .venv/ready
	SHARDGUARD_TEST_EMBEDDED=1 $(PYTEST) --numprocesses=$(WORKERS) --dist=loadfile $(EMBEDDED_TESTS)

lint: .venv/ready
	$(VENV)/ruff check
	$(VENV)/ruff format --check
	$(VENV)/mypy
	$(VENV)/lint-imports --no-cache
	$(INSTALLER) --strict --prefix '$(PREFIX)' --destdir '$(BUILD)/root' >/dev/null

FRAMEWORKS ?= all
test-frameworks: .venv/ready
	SHARDGUARD_TEST_FRAMEWORKS=$(FRAMEWORKS) $(PYTEST) tests/frameworks

test-everyday: .venv/ready
	@tools/setup.sh gdb valgrind fakeroot nodejs default-jdk-headless
	$(PYTEST) tests/everyday

test-toolchains: .venv/ready
	@tools/setup.sh gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user musl-tools
	$(PYTEST) tests/guard_toolchains

# Unpacked, not installed, since the package would start a server on every address.
$(BUILD)/prometheus/usr/bin/promtool:
	mkdir -p '$(BUILD)/prometheus'
	cd '$(BUILD)/prometheus' && apt-get download -qq prometheus \
		$$(apt-cache pkgnames promtool) && for deb in *.deb; do dpkg -x "$$deb" .; done

test-prometheus: .venv/ready $(BUILD)/prometheus/usr/bin/promtool
	PATH='$(BUILD)/prometheus/usr/bin':"$$PATH" $(PYTEST) tests/monitor/test_prometheus.py

.PHONY: test-login
test-login: .venv/ready
	$(PYTEST) -rs tests/login

.PHONY: test-vendors
test-vendors: .venv/ready
	$(PYTEST) -rs tests/vendors

RELEASES ?= bookworm trixie sid
test-matrix: .venv/ready
	@tools/setup.sh debootstrap
	$(VENV)/python -m tests.matrix $(RELEASES)

# Slurm records GPU memory from 23.02, so these run in the Debian 13 chroot.
test-accounting:
	TESTS="$${TESTS:-tests/accounting}" $(MAKE) test-matrix RELEASES=trixie

.PHONY: test-node test-ansible
test-node: .venv/ready
	@tools/setup.sh debootstrap e2fsprogs git qemu-system-x86
	$(PYTEST) --exitfirst tests/node

test-ansible: .venv/ready
	@tools/setup.sh debootstrap
	$(PYTEST) --exitfirst tests/ansible

# With the Python on PATH, which should have pytest, nvidia-ml-py and the frameworks to check.
test-gpu:
	python3 -m pytest -rs $(PYTEST_FLAGS) tests/hardware

BENCHMARKS ?= $(filter-out _%,$(basename $(notdir $(wildcard tests/bench/*.py))))
bench: .venv/ready
	@missed=0; for name in $(BENCHMARKS); do $(VENV)/python -m tests.bench.$$name || missed=1; done; exit $$missed

STEPS ?= 10000
SEED ?= 1
soak: .venv/ready
	$(VENV)/python -m tests.soak $(STEPS) $(SEED)

.PHONY: soak-matrix
soak-matrix:
	MODULE='tests.soak $(STEPS) $(SEED)' $(MAKE) test-matrix

SECONDS ?= 600
fuzz: .venv/ready
	@tools/setup.sh clang libclang-rt-dev
	@$(VENV)/pip install --quiet atheris
	$(VENV)/python -m tests.fuzz $(SECONDS) $(FUZZERS)

-include packaging/packages.mk

clean:
	rm -rf build dist .venv
