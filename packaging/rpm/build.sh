# `make rpm`: a package for this machine's distribution, Slurm release and Python.
set -eu
. packaging/common.sh
need rpmbuild "rpm-build (on Debian: rpm)"
find_slurm_release

top=$BUILD/rpm
rm -rf "$top"
mkdir -p "$top/SOURCES" "$top/tmp"
tar -czf "$top/SOURCES/shardguard-$VERSION.tar.gz" --exclude=__pycache__ --transform "s,^,shardguard-$VERSION/," \
	LICENSE Makefile README.md CHANGELOG.md CONTRIBUTING.md pyproject.toml \
	acceptance docs guard packaging shardguard simulator spank

# Where dpkg keeps the system, rpm knows of no installed package.
set --
! command -v dpkg-query >/dev/null || set -- --nodeps --dbpath "$top/db"
[ "$PACKAGES" = pip ] || set -- "$@" --with system_packages
rpmbuild -bb --quiet "$@" packaging/rpm/shardguard.spec \
	-D "_topdir $top" -D "_tmppath $top/tmp" -D "_rpmdir $top/RPMS" -D "package_version $VERSION" \
	-D "slurm_package ${SLURM_PACKAGE:-slurm}" -D "slurm_release $release" -D "slurm_next $next" \
	-D "embedded_python $PYTHON" \
	-D "make_settings BUILD='$BUILD' PACKAGES='$PACKAGES' PYTHON='$PYTHON' SLURM_PREFIX='$SLURM_PREFIX'"
mv -v "$top"/RPMS/*/shardguard-*.rpm "$DIST"
