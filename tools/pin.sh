#!/bin/sh
# Renews packaging/requirements.txt: the newest releases that pyproject.toml allows, for every Python from 3.9 on.
# Read the difference before you commit it, since root installs these on every node.
set -eu
cd "$(dirname "$0")/.."

make -s .venv/ready
.venv/bin/pip install --quiet uv
.venv/bin/uv pip compile pyproject.toml --quiet --upgrade --universal --python-version 3.9 --only-binary :all: \
	--generate-hashes --no-annotate --custom-compile-command tools/pin.sh --output-file packaging/requirements.txt
