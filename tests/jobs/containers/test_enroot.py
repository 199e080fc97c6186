"""Real enroot and pyxis under real srun. Debian 12 and conda-forge have neither, so CI leaves these out.

With enroot on PATH:  SHARDGUARD_TEST_PYXIS=/path/to/spank_pyxis.so make test SUITE=containers
"""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.jobs.containers import jobs
from tests.jobs.frameworks.cases import CAP, MOST

PYXIS = os.environ.get("SHARDGUARD_TEST_PYXIS")
pytestmark = pytest.mark.skipif(not PYXIS, reason="SHARDGUARD_TEST_PYXIS does not name spank_pyxis.so")
WITHOUT_DRIVER = "layers=env,python"
RUNTIMES = pytest.mark.parametrize("runtime", ["enroot", "pyxis"])


class Site:
    def __init__(self, start_cluster, gpus, folder, recipes):
        self.folder, self.hook = folder, recipes / "enroot/60-shardguard.sh"
        for name in ("bin", "config/hooks.d", "config/mounts.d", "shared"):
            (folder / name).mkdir(parents=True)
        (folder / "shared").chmod(0o1777)
        binds = (f"{path} {path} none x-create=dir,rbind\n" for path in jobs.needed_folders(gpus))
        (folder / "config/mounts.d/host.fstab").write_text("".join(binds))
        # pyxis takes no paths from the job, and the machine's own enroot.conf is not ours to write.
        paths = [f"ENROOT_{name}_PATH={folder}/shared/{name}" for name in ("RUNTIME", "CACHE", "DATA")]
        paths += [
            f"ENROOT_CONFIG_PATH={folder}/config",
            "ENROOT_LOGIN_SHELL=n",
        ]  # the jobs' user has no shell
        start = f'exec env {" ".join(paths)} {shutil.which("enroot")} "$@"'
        (folder / "bin/enroot").write_text(f"#!/bin/sh\n{start}\n")
        (folder / "bin/enroot").chmod(0o755)
        self.path = f"{folder}/bin:{Path(shutil.which('enroot')).parent}:/usr/sbin:/usr/bin"
        self.cluster = start_cluster(gpus=gpus, daemon_env={"PATH": self.path})
        self.build("plain", "")
        self.build("own-paths", "PYTHONPATH=/opt/app:/opt/lib\nLD_PRELOAD=libm.so.6\n")

    def build(self, name, environment):
        root = self.folder / name
        (root / "etc").mkdir(parents=True)
        (root / "root").mkdir()
        for link in jobs.LINKS:
            (root / link).symlink_to(f"usr/{link}")
        (root / "etc/environment").write_text(f"PATH=/usr/bin\n{environment}")
        subprocess.run(["mksquashfs", root, f"{root}.sqsh", "-quiet", "-no-progress"], check=True)
        created = self.cluster.run("env", f"PATH={self.path}", "enroot", "create", f"{root}.sqsh")
        assert created.returncode == 0, created.stderr

    def srun(self, runtime, command, *options, image="plain", hook=True, settings=WITHOUT_DRIVER, outside=()):
        link = self.folder / "config/hooks.d" / self.hook.name
        link.unlink(missing_ok=True)
        if hook:
            link.symlink_to(self.hook)
        self.cluster.configure(settings)
        with open(self.cluster.etc / "plugstack.conf", "a") as plugstack:
            plugstack.write(f"required {PYXIS} runtime_path={self.folder}/shared\n")
        if runtime == "pyxis":
            start = [f"--container-image={self.folder}/{image}.sqsh", "--no-container-mount-home"]
        else:
            start = [*outside, "env", f"PATH={self.path}", "enroot", "start", image]
        return self.cluster.run("srun", "--gres=shard:1", *options, *start, *command)


@pytest.fixture(scope="module")
def site(start_module_cluster, gpus, folder, recipes):
    return Site(start_module_cluster, gpus, folder, recipes)


@RUNTIMES
@pytest.mark.parametrize(("hook", "expected"), [(False, MOST), (True, CAP)])
def test_an_old_pytorch_is_held_only_with_the_hook(site, gpus, runtime, hook, expected):
    assert jobs.held(site.srun(runtime, [*jobs.torch(gpus), "--device=0"], hook=hook)) == expected


@pytest.mark.parametrize("options", [[], ["--container-remap-root"]])
def test_the_processes_in_a_pyxis_container_share_the_jobs_budget(site, gpus, options):
    two = [*jobs.raw(gpus, 1024), *jobs.raw(gpus, MOST)]
    run = site.srun("pyxis", two, *options, settings="layers=driver")
    assert run.stdout.split() == ["1024", str(jobs.BUDGET - 1024 - 2 * jobs.CONTEXT)], run.stderr


def test_processes_inside_and_outside_enroot_share_the_jobs_budget(site, gpus):
    outside = jobs.raw(gpus, 1024)
    run = site.srun("enroot", jobs.raw(gpus, MOST), outside=outside, settings="layers=driver")
    assert run.stdout.split() == ["1024", str(jobs.BUDGET - 1024 - 2 * jobs.CONTEXT)], run.stderr


@RUNTIMES
def test_an_image_sees_its_own_search_paths_and_has_the_layers(site, gpus, runtime):
    (seen,) = jobs.reports(site.srun(runtime, jobs.report(gpus), image="own-paths", settings=""))
    assert seen["has"] == ["hook", "library"]
    assert (seen["sys.path"][:3], seen["LD_PRELOAD"]) == (["", "/opt/app", "/opt/lib"], "libm.so.6")


def test_under_pyxis_the_ranks_divide_the_share(site):
    run = site.srun("pyxis", ["printenv", "SHARDGUARD_LIMIT_MB"], "--ntasks=2")
    assert run.stdout.split() == ["1536", "1536"], run.stderr
