"""The enroot hook alone, in a real step, with the files that enroot gives a hook."""

import pytest

from tests.jobs.frameworks.cases import CAP


@pytest.fixture(scope="module")
def cluster(start_module_cluster, gpus):
    return start_module_cluster("layers=env,python,driver", gpus=gpus)


@pytest.fixture
def run_hook(cluster, recipes):
    def run(*options, image="", **env):
        """The mounts that it adds, and the container's variables."""
        script = 'printf %s "$1" >environ; : >mounts; "$0" && cat mounts && echo ==== && cat environ'
        env.update(ENROOT_ENVIRON="environ", ENROOT_MOUNTS="mounts")
        hook = recipes / "enroot/60-shardguard.sh"
        result = cluster.run("srun", *options, "sh", "-c", script, hook, image, env=env)
        assert result.returncode == 0, result.stderr
        mounts, environ = (part.splitlines() for part in result.stdout.split("====\n"))
        return [line.split() for line in mounts], dict(line.split("=", 1) for line in environ)

    return run


def test_it_brings_the_files_and_the_variables_in(run_hook, installation):
    (library, ledger), seen = run_hook("--gres=shard:1")
    assert library[:2] == [str(installation.library)] * 2 and "ro" in library[3].split(",")
    assert ledger[:2] == [seen["SHARDGUARD_LEDGER"]] * 2 and "rw" in ledger[3].split(",")
    assert seen["SHARDGUARD_LIMIT_MB"] == str(CAP) and seen["LD_PRELOAD"] == str(installation.guard)
    assert seen["SHARDGUARD_PLAN"].startswith("step=0 headroom=")


def test_under_pyxis_it_leaves_each_task_its_own_variables(run_hook):
    mounts, seen = run_hook("--gres=shard:1", PYXIS_VERSION="0.24.0")
    assert (len(mounts), seen) == (2, {})


@pytest.mark.parametrize("env", [{}, {"PYXIS_VERSION": "0.24.0"}], ids=["enroot", "pyxis"])
def test_an_images_own_settings_are_kept(run_hook, installation, env):
    image = "PYTHONPATH=/old\nPYTHONPATH=/opt/app\nLD_PRELOAD=\nCUPY_GPU_MEMORY_LIMIT=5\n"
    _, seen = run_hook("--gres=shard:1", image=image, **env)
    assert seen["PYTHONPATH"] == f"{installation.packages}/shardguard/hook/site:/opt/app"
    assert seen["LD_PRELOAD"] == str(installation.guard)
    assert seen["CUPY_GPU_MEMORY_LIMIT"] == "5"


def test_a_users_text_stays_in_its_own_variable(run_hook):
    _, seen = run_hook("--gres=shard:1", PYTORCH_ALLOC_CONF="odd:$(id)*%20")
    assert seen["PYTORCH_ALLOC_CONF"].startswith("odd:$(id)*%20,")
    _, seen = run_hook("--gres=shard:1", PYTORCH_ALLOC_CONF="odd:1\nOTHER=2")
    assert "OTHER" not in seen and seen["SHARDGUARD_LIMIT_MB"] == str(CAP)


@pytest.mark.parametrize("options", [[], ["--gres=shard:1", "--shardguard=off"]])
def test_it_does_nothing_for_a_step_without_a_cap(run_hook, options):
    assert run_hook(*options, image="A=1\n") == ([], {"A": "1"})
