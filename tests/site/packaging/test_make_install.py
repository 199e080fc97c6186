"""`make install` and `make uninstall`, and an installation that rebuilds itself."""

import os
import re
import stat
import struct
import subprocess

import pytest

from shardguard.installation import Installation
from tests.helpers.quick import slow
from tests.site.packaging.contents import assert_caps_a_job, assert_complete, files_under, slurm_releases


@pytest.mark.parametrize("has_acl", [False, True], ids=["umask", "default ACL"])
def test_an_installation_needs_no_checkout_and_ignores_tight_defaults(
    disposable_checkout, public_path, has_acl
):
    prefix = public_path / "new/prefix"
    if has_acl:  # user::rwx, group::rwx, other::---
        entries = struct.pack("<I" + "HHi" * 3, 2, 1, 7, -1, 4, 7, -1, 32, 0, -1)
        os.setxattr(public_path, "system.posix_acl_default", entries)
    disposable_checkout.make("install", f"PREFIX={prefix}", umask=0o077)
    disposable_checkout.remove()
    assert_complete(prefix)
    assert {stat.S_IMODE(path.stat().st_mode) for path in public_path.rglob("*")} == {0o644, 0o755}
    assert_caps_a_job(prefix)


def test_a_simulator_that_does_not_compile_fails_only_the_sandbox_that_needs_it(
    disposable_checkout, public_path
):
    (disposable_checkout.path / "simulator/nvml.c").write_text("#error broken on purpose\n")
    disposable_checkout.make("install", f"PREFIX={public_path}")
    assert_caps_a_job(public_path)
    command = [public_path / "bin/shardguard", "sandbox", "--simulate", "--", "true"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 3 and "broken on purpose" in result.stderr


@slow
def test_an_installation_rebuilds_itself_with_no_network(disposable_checkout, public_path):
    disposable_checkout.make("install", f"PREFIX={public_path}", "SLURM_PREFIX=/usr")
    disposable_checkout.remove()
    before = files_under(public_path)
    (public_path / "lib/slurm/spank_shardguard.so").unlink()
    env = {**os.environ, "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": ""}
    subprocess.run([public_path / "bin/shardguard", "build"], env=env, cwd="/", check=True)
    assert files_under(public_path) == before
    assert '"slurm_prefix": "/usr"' in (public_path / "lib/shardguard/build.json").read_text()
    assert_caps_a_job(public_path)


@slow
def test_changed_sources_are_compiled_even_if_they_are_older_than_the_objects(
    disposable_checkout, public_path
):
    disposable_checkout.make("install", f"PREFIX={public_path}")
    source = disposable_checkout.path / "guard/view.c"
    source.write_text(source.read_text() + "EXPORT int shardguard_next_release;\n")
    os.utime(source, (0, 0))
    disposable_checkout.make("install", f"PREFIX={public_path}")
    assert b"shardguard_next_release" in (public_path / "lib/shardguard/libshardguard.so").read_bytes()


def test_a_python_package_with_another_hash_is_refused(disposable_checkout, tmp_path):
    pins = disposable_checkout.path / "packaging/requirements.txt"
    pins.write_text(re.sub(r"sha256:\w{4}", "sha256:0000", pins.read_text()))
    result = disposable_checkout.make("install", f"PREFIX={tmp_path}/prefix", check=False)
    assert result.returncode and "DO NOT MATCH THE HASHES" in result.stderr
    assert not (tmp_path / "prefix").exists()


def test_destdir_stages_files_that_work_at_the_prefix(checkout, public_path, tmp_path):
    prefix = public_path / "prefix"
    checkout.make("install", f"PREFIX={prefix}", f"DESTDIR={tmp_path}/stage")
    assert not prefix.exists()
    subprocess.run(["cp", "-a", f"{tmp_path}/stage{prefix}", prefix], check=True)
    for name in files_under(prefix):
        text = (prefix / name).read_bytes()
        assert os.fsencode(tmp_path) not in text, name
        assert b"@PREFIX@" not in text or name.startswith("lib/shardguard/python/"), name
    unit = (prefix / "lib/systemd/system/shardguard-watch.service").read_text()
    assert f"ExecStart={prefix}/bin/shardguard watch" in unit
    assert_caps_a_job(prefix)


def test_the_systems_packages_replace_those_of_an_earlier_install(checkout, public_path):
    (public_path / "lib/shardguard/python/rich").mkdir(parents=True)
    (public_path / "lib/shardguard/python/rich/__init__.py").touch()
    checkout.make(
        "install", f"PREFIX={public_path}", "PACKAGES=system", env={**os.environ, "PIP_NO_INDEX": "1"}
    )
    brought = {path.name for path in (public_path / "lib/shardguard/python").iterdir()}
    assert brought == {"shardguard", "_shardguard_slurm.abi3.so"}
    assert_caps_a_job(public_path)


@pytest.mark.parametrize("staged", [pytest.param(False, marks=slow), True])
def test_uninstall_removes_its_own_files_and_no_others(checkout, public_path, staged):
    place = [f"DESTDIR={public_path}", "PREFIX=/usr"] if staged else [f"PREFIX={public_path}/usr"]
    others = {"bin/other", "lib/slurm/other.so", "share/man/man1/other.1", "share/shardguard/notes.txt"}
    for name in others:
        (public_path / "usr" / name).parent.mkdir(parents=True, exist_ok=True)
        (public_path / "usr" / name).touch()
    checkout.make("install", *place)
    assert "Removed" in checkout.make("uninstall", *place, "CC=false").stdout
    assert files_under(public_path / "usr") == others
    assert "Nothing is installed" in checkout.make("uninstall", *place).stdout


@slow
def test_jobs_still_run_where_the_line_outlives_the_installation(checkout, public_path, start_cluster):
    checkout.make("install", f"PREFIX={public_path}")
    cluster = start_cluster(plugin=False)
    line = Installation(public_path).plugstack_line(f"state_dir={cluster.state_dir} shards_per_gpu=4")
    (cluster.etc / "plugstack.conf").write_text(line + "\n")
    assert cluster.srun("--gres=shard:1").env["SHARDGUARD_FRACTION"] == "0.25"
    checkout.make("uninstall", f"PREFIX={public_path}")
    assert "SHARDGUARD_FRACTION" not in cluster.srun("--gres=shard:1").env
    assert not cluster.drained()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["install", "PREFIX={tmp}/a b"], "without spaces or punctuation"),
        (["install", "PREFIX={tmp}/a`b"], "without spaces or punctuation"),
        (["install", "PREFIX="], "cannot be empty"),
        (["uninstall", "PREFIX=", "DESTDIR={tmp}"], "cannot be empty"),
        (["install", "PREFIX={tmp}/p", "SLURM_PREFIX={tmp}"], "there is no include/slurm/spank.h under"),
        (["install", "PREFIX={tmp}/p", "CC=false"], "a C compiler and Slurm's headers are needed"),
    ],
)
def test_a_bad_setting_names_its_cause_and_installs_nothing(checkout, tmp_path, arguments, message):
    result = checkout.make(*(word.format(tmp=tmp_path) for word in arguments), check=False)
    assert result.returncode and message in result.stderr and "Traceback" not in result.stderr
    assert not files_under(tmp_path)


def test_headers_of_another_release_than_sruns_are_refused(checkout, tmp_path):
    """As with SchedMD's debs and Debian's libslurm-dev. That Slurm would not load the plugin."""
    srun = tmp_path / "slurm/bin/srun"
    srun.parent.mkdir(parents=True)
    srun.write_text("#!/bin/sh\necho slurm 21.08.8\n")
    srun.chmod(0o755)
    env = {**os.environ, "PATH": f"{srun.parent}:{os.environ['PATH']}"}
    for target in ("install", "deb"):
        result = checkout.make(target, f"PREFIX={tmp_path}/prefix", env=env, check=False)
        assert result.returncode and f"but {srun} is 21.08" in result.stderr
        assert "slurm-smd-dev" in result.stderr and not (tmp_path / "prefix").exists()
    checkout.make("for-role", "SLURM_PREFIX=/usr", env=env)  # whose own srun counts


def test_the_real_srun_is_compared_though_the_machine_has_no_slurm_conf(checkout, tmp_path):
    (tmp_path / "slurm").mkdir()
    (tmp_path / "slurm/spank.h").touch()
    (tmp_path / "slurm/slurm.h").write_text("#define SLURM_VERSION_NUMBER 0x150808\n")
    env = {**os.environ, "CPPFLAGS": f"-I{tmp_path}", "SLURM_CONF": "/dev/null"}
    result = checkout.make("install", f"PREFIX={tmp_path}/prefix", env=env, check=False)
    assert "the headers are of Slurm 21.08, but" in result.stderr and slurm_releases()[0] in result.stderr
