# What the deb's and the rpm's build.sh share. They run in the checkout, with the settings of packages.mk.

fail() {
	echo "shardguard: $*" >&2
	exit 1
}

need() { command -v "$1" >/dev/null || fail "$1 is missing; install $2"; }

# Sets release (22.05) and next (22.06), from the headers that the plugin will be compiled against.
find_slurm_release() {
	release=$("$PYTHON" -B -m shardguard.installer slurm-release --slurm-prefix "$SLURM_PREFIX")
	next=$(echo "$release" | awk -F. '{ printf "%d.%02d", $1, $2 + 1 }')
}

umask 022
mkdir -p "$DIST"
