# Prepares the machine that .ci/run expects. Add checks there, not here.
name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    container:
      image: debian:12
      # The tests mount file systems, enter chroots and make cgroups. --init reaps their orphans.
      options: --privileged --init
    steps:
      - name: Install what the two actions need
        # Without git, the checkout is a tarball with no history.
        run: |
          apt-get update -qq
          apt-get install -y -qq --no-install-recommends bzip2 ca-certificates git
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # make test-compat builds the released commit
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - name: Run all checks
        run: |
          git config --global --add safe.directory "$GITHUB_WORKSPACE"
          .ci/run
