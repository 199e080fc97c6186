# Included by the top Makefile.

DIST ?= $(CURDIR)/dist
# The system package that a deb or rpm is tied to. Found if left empty; `none` for a Slurm built by hand.
SLURM_PACKAGE ?=

VERSION = $(shell sed -n 's/^version = "\(.*\)"/\1/p' pyproject.toml)
PACKAGE_SETTINGS = VERSION='$(VERSION)' DIST='$(abspath $(DIST))' BUILD='$(abspath $(BUILD))' \
	PACKAGES='$(PACKAGES)' PYTHON='$(SYSTEM_PYTHON)' SLURM_PREFIX='$(SLURM_PREFIX)' SLURM_PACKAGE='$(SLURM_PACKAGE)'

.PHONY: dist deb rpm for-role

$(BUILD)/dist-tools/ready:
	$(SYSTEM_PYTHON) -m venv '$(@D)'
	'$(@D)/bin/pip' install --quiet build hatchling
	@touch '$@'

# The wheel is built from the sdist, so that neither can lack a file unnoticed.
dist: $(BUILD)/dist-tools/ready
	'$(<D)/bin/python' -I -m build --no-isolation --outdir '$(DIST)' .

deb rpm:
	@$(PACKAGE_SETTINGS) sh packaging/$@/build.sh

# For the Ansible role. It prints all that a build depends on, but for the sources; or with CHECK_SETTINGS=1 it
# checks the words of a plugstack line on its input.
for-role:
ifndef CHECK_SETTINGS
	@release=$$($(INSTALLER) slurm-release) && python=$$($(SYSTEM_PYTHON) -V) && \
		echo "Slurm $$release, $${python%.*} of $(SYSTEM_PYTHON), $(PACKAGES) packages, in $(PREFIX)"
else
	@$(INSTALLER) check-settings
endif
