#!/bin/sh
# Installs the system packages that are missing, and says which.
#
#   tools/setup.sh [PACKAGE...]    those that the sandbox needs, and these Debian packages too
# shellcheck disable=SC2086
set -eu
PATH=$PATH:/usr/local/sbin:/usr/sbin:/sbin

has() { command -v "$1" >/dev/null; }

if ! has dpkg-query; then
	for program in cc make slurmd slurmctld srun munged; do
		has $program && continue
		echo "shardguard: $program is missing, and only Debian and Ubuntu are set up automatically." >&2
		echo "On EL or Fedora install: gcc make python3-devel python3-pip munge slurm slurm-devel" \
			"slurm-slurmd slurm-slurmctld" >&2
		exit 1
	done
	exit 0
fi

wanted="gcc libc6-dev python3-venv libpython3-dev $*"
has munged || wanted="$wanted munge"
# A Slurm that did not come from Debian is the site's own. A second one beside it would not match.
if ! has srun || dpkg-query -W -f '${Status}' slurm-client 2>/dev/null | grep -q ' installed'; then
	wanted="$wanted slurm-client slurmd slurmctld libslurm-dev"
fi

missing=
for package in $wanted; do
	dpkg-query -W -f '${Status}\n' "$package" 2>/dev/null | grep -q ' installed' || missing="$missing $package"
done
[ -n "$missing" ] || exit 0

daemons=$(printf '%s\n' $missing | grep -x -e slurmd -e slurmctld -e munge || true)
if [ -n "$daemons" ] && { [ -e /etc/slurm/slurm.conf ] || [ -e /run/slurm/conf ]; }; then
	echo "shardguard: this machine belongs to a Slurm cluster, which newly installed daemons could join." >&2
	echo "Use another machine, or install these yourself and keep their services off:$missing" >&2
	exit 1
fi

echo "shardguard: installing with apt-get:$missing"
as_root=
if [ "$(id -u)" != 0 ]; then
	has sudo || { echo "shardguard: there is no sudo; have root install those, and try again" >&2; exit 1; }
	as_root=sudo
fi
$as_root apt-get update -qq
# The sandbox runs daemons of its own, so the packages' services are neither started nor left enabled.
$as_root env DEBIAN_FRONTEND=noninteractive SYSTEMD_OFFLINE=1 \
	apt-get install -y -qq --no-install-recommends $missing >/dev/null
if [ -n "$daemons" ] && [ -d /run/systemd/system ]; then
	$as_root systemctl disable --quiet $daemons
fi
