# `make deb`: a package for this machine's Debian or Ubuntu release, Slurm release and Python.
set -eu
. packaging/common.sh
need dpkg-shlibdeps dpkg-dev
find_slurm_release

version_of() { dpkg-query -W -f '${db:Status-Status} ${Version}\n' "$1" 2>/dev/null | sed -n 's/^installed //p'; }
owner_of() { dpkg-query -S "$1" 2>/dev/null | sed -n '1s/:.*//p'; }

# Every Slurm host has one of these: Debian's, or SchedMD's own.
for candidate in slurm-wlm-basic-plugins slurm-smd; do
	[ -n "$SLURM_PACKAGE" ] || [ -z "$(version_of $candidate)" ] || SLURM_PACKAGE=$candidate
done
advice="name Slurm's package with SLURM_PACKAGE=, or set that to none"
[ -n "$SLURM_PACKAGE" ] || fail "cannot tell which package Slurm came in; $advice"
depends=
if [ "$SLURM_PACKAGE" != none ]; then
	case $(version_of "$SLURM_PACKAGE") in
	"$release".*) depends="$SLURM_PACKAGE (>= $release), $SLURM_PACKAGE (<< $next), " ;;
	*) fail "the headers are those of Slurm $release, and no $SLURM_PACKAGE $release is installed; $advice" ;;
	esac
fi

work=$BUILD/deb root=$BUILD/deb/debian/shardguard
rm -rf "$work"
make -s install PREFIX=/usr DESTDIR="$root" BUILD="$BUILD" PACKAGES="$PACKAGES" PYTHON="$PYTHON" \
	SLURM_PREFIX="$SLURM_PREFIX" >/dev/null
# The machine that gets the package may have no compiler. Without these, its sandbox needs one.
"$PYTHON" -B -m simulator --prebuild "$root/usr/lib/shardguard/simulator" || true
"$PYTHON" -I packaging/handover.py "$root" "$work"
find "$root" -name '*.so' -exec strip --strip-unneeded {} +
gzip -9n "$root"/usr/share/man/man?/*
install -Dm644 LICENSE "$root/usr/share/doc/shardguard/copyright"
install -m644 README.md CHANGELOG.md CONTRIBUTING.md "$root/usr/share/doc/shardguard/"
install -Dm644 -t "$root/usr/share/doc/shardguard/docs" docs/*.md

for key in python libslurm; do
	owner=$(owner_of "$(sed -n "s/.*\"$key\": \"\(.*\)\".*/\1/p" "$root/usr/lib/shardguard/build.json")")
	depends=$depends${owner:+${owner%-minimal}, }
done
recommends=
if [ "$PACKAGES" = system ]; then
	depends="${depends}python3-cffi-backend, python3-prometheus-client (>= 0.16), python3-rich (>= 13), "
	recommends=python3-pynvml # in contrib
fi

cp packaging/deb/control "$work/debian/control"
version=$VERSION-1+slurm$release
maintainer="${DEBFULLNAME:-shardguard} <${DEBEMAIL:-root@localhost}>"
printf 'shardguard (%s) unstable; urgency=medium\n\n  * Built for Slurm %s.\n\n -- %s  %s\n' \
	"$version" "$release" "$maintainer" "$(date -R)" >"$work/debian/changelog"
gzip -9n <"$work/debian/changelog" >"$root/usr/share/doc/shardguard/changelog.Debian.gz"
install -D -t "$root/DEBIAN" packaging/deb/postinst packaging/deb/prerm packaging/deb/postrm
cat "$work/after" >>"$root/DEBIAN/postinst"
{ echo '#!/bin/sh' && echo '[ "$1" = upgrade ] || exit 0' && cat "$work/before"; } >"$root/DEBIAN/preinst"
chmod 755 "$root/DEBIAN/preinst"

cd "$work"
find "$root" -name '*.so' -exec dpkg-shlibdeps --warnings=0 {} +
dpkg-gencontrol -P"$root" -DMaintainer="$maintainer" -Vours:Depends="$depends" -Vours:Recommends="$recommends"
(cd "$root" && find usr -type f -exec md5sum {} + >DEBIAN/md5sums)
dpkg-deb --root-owner-group -Zgzip --build "$root" "$DIST"
