# Built by `make rpm`, which defines package_version, slurm_package, slurm_release, slurm_next,
# embedded_python and make_settings.
%bcond_with system_packages

# The installer has compiled the byte code for the Python that it embeds, and has chosen each #! line.
%global __os_install_post %{nil}
%global clamp_mtime_to_source_date_epoch 0
%global source_date_epoch_from_changelog 0
%global debug_package %{nil}
%global _build_id_links none
# The packages that it brings along are private, and what users copy from share/ is not ours to run.
%global __requires_exclude ^python[0-9.]*dist
%global __requires_exclude_from ^/usr/(share|lib/shardguard/python/.*\\.py$)

Name: shardguard
Version: %{package_version}
Release: 1.slurm%{slurm_release}%{?dist}
Summary: Holds Slurm shard jobs to their share of a GPU's memory
License: MIT
Source0: %{name}-%{version}.tar.gz
AutoProv: no

BuildRequires: gcc make
Requires(pre): coreutils gzip tar
%if "%{slurm_package}" != "none"
BuildRequires: (%{slurm_package} >= %{slurm_release} with %{slurm_package} < %{slurm_next})
Requires: (%{slurm_package} >= %{slurm_release} with %{slurm_package} < %{slurm_next})
%endif
%if %{with system_packages}
Requires: python3-cffi >= 1.14, python3-prometheus_client >= 0.16, python3-rich >= 13
Recommends: python3dist(nvidia-ml-py)
%endif

%description
A SPANK plugin that caps the GPU memory of jobs that ask for shards, with
commands to check, explain and monitor the caps.

Installing it enables neither the plugin nor its monitoring service.
See spank_shardguard(8).

%prep
%setup -q

%install
make -s install PREFIX=/usr DESTDIR=%{buildroot} %{make_settings} >/dev/null
# The machine that gets the package may have no compiler. Without these, its sandbox needs one.
%{embedded_python} -B -m simulator --prebuild %{buildroot}/usr/lib/shardguard/simulator || :
%{embedded_python} -I packaging/handover.py %{buildroot} .
find %{buildroot} -name '*.so' -exec strip --strip-unneeded {} +
gzip -9n %{buildroot}/usr/share/man/man?/*

%pre -f before

%posttrans -f after

%preun
if [ $1 = 0 ]; then
	# 3 is its refusal. An installation that is too damaged to run can still be removed.
	/usr/bin/shardguard uninstall --dry-run || [ $? != 3 ] || exit 1
	[ ! -d /run/systemd/system ] || systemctl disable --now shardguard-watch.service || :
fi

%postun
if [ $1 = 0 ]; then
	# Root's jobs may have left the byte code of their own Pythons.
	rm -rf /usr/lib/shardguard
elif [ -d /run/systemd/system ]; then
	systemctl daemon-reload && systemctl try-restart shardguard-watch.service || :
fi

%files
%license LICENSE
%doc README.md CHANGELOG.md CONTRIBUTING.md docs
/usr/bin/shardguard
%dir /usr/lib/slurm
/usr/lib/slurm/spank_shardguard.so
/usr/lib/shardguard
/usr/lib/systemd/system/shardguard-watch.service
/usr/share/bash-completion/completions/shardguard
/usr/share/man/man1/shardguard.1*
/usr/share/man/man8/spank_shardguard.8*
/usr/share/shardguard
