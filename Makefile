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
INSTALLER := $(SYSTEM_PYTHON) -B -m shardguard.installer --work '$(BUILD)' --packages '$(PACKAGES)' \
	--python '$(PYTHON)' --slurm-prefix '$(SLURM_PREFIX)' $(if $(STRICT),--strict)

.PHONY: all install uninstall demo lint test test-compat test-gpu gpu-kit bench clean

all:
	$(INSTALLER) install --prefix '$(PREFIX)' --destdir '$(BUILD)/root'

install:
ifeq ($(if $(SUDO_USER),$(origin BUILD)),file)  # so as to leave nothing of root's in a user's checkout
	@work=$$(mktemp -d) && trap 'rm -rf "$$work"' EXIT && $(MAKE) -s install BUILD="$$work"
else
	@$(INSTALLER) install --prefix '$(PREFIX)' --destdir '$(DESTDIR)'
endif

uninstall:
	@$(INSTALLER) uninstall --prefix '$(PREFIX)' --destdir '$(DESTDIR)'

.venv/ready: pyproject.toml
	@tools/setup.sh
	@echo "shardguard: installing the Python packages of pyproject.toml into .venv"
	@$(SYSTEM_PYTHON) -m venv .venv
	@$(VENV)/pip install --quiet --editable '.[test,lint]'
	@touch $@

demo: .venv/ready
	@$(VENV)/shardguard demo
	@echo "In this clone, the command is $(VENV)/shardguard."

lint: .venv/ready
	$(VENV)/ruff check
	$(VENV)/ruff format --check
	$(VENV)/mypy
	$(VENV)/lint-imports --no-cache
	$(VENV)/python tools/generate.py --check
	$(INSTALLER) install --strict --prefix '$(PREFIX)' --destdir '$(BUILD)/root' >/dev/null

# tools/test.sh lists the suites and their variables.
test: .venv/ready
	@BUILD='$(BUILD)' FUZZ_SECONDS='$(SECONDS)' tools/test.sh $(SUITE)

test-compat: .venv/ready
	@tools/test.sh compat

# With the Python on PATH, which should have pytest, nvidia-ml-py and the frameworks to check.
test-gpu:
	python3 -m tests.hardware --report '$(BUILD)/gpu-report' $(PYTEST_FLAGS)

# The same checks for an offline machine without Slurm.
gpu-kit: .venv/ready
	@tools/setup.sh patchelf
	@$(VENV)/python tools/gpu_kit.py '$(DIST)/shardguard-gpu-kit.tar.gz'

BENCHMARKS ?= $(filter-out _%,$(basename $(notdir $(wildcard tests/bench/*.py))))
bench: .venv/ready
	@tools/setup.sh binutils procps strace
	@missed=0; for name in $(BENCHMARKS); do $(VENV)/python -m tests.bench.$$name || missed=1; done; exit $$missed

-include packaging/packages.mk

clean:
	rm -rf build dist .venv
