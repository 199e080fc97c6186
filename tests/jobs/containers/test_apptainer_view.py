"""Under the view layer a container is held with no recipe: a real, unprivileged Apptainer under real srun."""

import shlex

import pytest

from tests.helpers.quick import slow
from tests.jobs.containers import jobs
from tests.jobs.containers.test_apptainer import DEFINITION, Site, check_own_paths
from tests.jobs.frameworks import environments
from tests.jobs.frameworks.cases import CAP, MOST

ISOLATION = [(), ("--cleanenv",), ("--containall",)]
however_isolated = pytest.mark.parametrize(
    "options", ISOLATION, ids=lambda options: "".join(options) or "plain"
)


@pytest.fixture(scope="module")
def site(start_module_cluster, gpus, folder, recipes):
    return Site(start_module_cluster(gpus=gpus), gpus, folder, recipes)


def srun(site, *command, settings="", **options):
    return site.srun("--shardguard=quiet", *command, settings=settings, **options)


@however_isolated
def test_processes_inside_and_outside_share_the_jobs_budget(site, gpus, options):
    inside = [*site.container("bare", *options), *jobs.raw(gpus, MOST)]
    run = srun(site, *jobs.raw(gpus, 1024), *inside)
    assert run.stdout.split() == ["1024", str(jobs.BUDGET - 1024 - 2 * jobs.CONTEXT)], run.stderr
    assert "ledger" not in run.stderr


@however_isolated
def test_a_container_prints_nothing_of_ours(site, options):
    run = srun(site, *site.container("bare", "--cwd=/", *options), "/bin/sh", "-c", "/bin/true; /bin/true")
    assert (run.returncode, run.stderr) == (0, "")


@pytest.mark.parametrize(
    "options", [pytest.param((), marks=slow), ("--containall",)], ids=["plain", "containall"]
)
def test_the_hook_comes_along_and_holds_an_old_pytorch(site, gpus, options):
    """The library alone would leave this process the whole budget."""
    command = [*site.container("bare", *options), *jobs.torch(gpus)]
    assert jobs.held(site.srun("--shardguard=procs=2", *command, settings="")) == jobs.BUDGET // 2 - 512


def test_a_container_that_keeps_the_variables_and_loses_the_library_is_held_by_them(site, gpus):
    container = ["env", "-u", "APPTAINER_MOUNT", *site.container("bare")]
    assert jobs.reports(srun(site, *container, *jobs.report(gpus)))[0]["has"] == []
    assert jobs.held(srun(site, *container, *jobs.torch(gpus, environments.NEW_TORCH))) == CAP


@pytest.mark.parametrize("options", [(), ("--containall",)], ids=["plain", "containall"])
def test_a_command_that_clears_its_environment_inside_keeps_the_layers_and_the_ledger(site, gpus, options):
    container = [*site.container("bare", *options), "/usr/bin/env", "-i"]
    assert jobs.reports(srun(site, *container, *jobs.report(gpus)))[0]["has"] == ["hook", "library"]
    run = srun(site, *jobs.raw(gpus, 1024), *container, *jobs.raw(gpus, MOST))
    assert run.stdout.split() == ["1024", str(jobs.BUDGET - 1024 - 2 * jobs.CONTEXT)], run.stderr


def test_a_sif_image_is_held(site, gpus):
    container = site.container("bare", "--unsquash", image="plain.sif")  # /dev/fuse may be root's alone
    assert srun(site, *container, *jobs.raw(gpus, MOST)).stdout.split() == [str(CAP)]


@pytest.mark.parametrize("way", ["conf", "conf --cleanenv", "wrapper --cleanenv", "both --cleanenv"])
def test_a_site_may_keep_its_recipes(site, gpus, way):
    run = srun(site, *jobs.raw(gpus, 1024), *site.container(*way.split()), *jobs.raw(gpus, MOST))
    assert run.stdout.split() == ["1024", str(jobs.BUDGET - 1024 - 2 * jobs.CONTEXT)], run.stderr
    assert "ledger" not in run.stderr and "preloaded" not in run.stderr


def test_a_writable_container_starts_is_held_and_is_left_as_it_was(site, gpus):
    site.build("writable", "true", "--sandbox")
    image = site.folder / "writable"
    for path in jobs.needed_folders(gpus):
        (image / path[1:]).mkdir(parents=True, exist_ok=True)
    before = {path: path.lstat().st_size for path in image.rglob("*")}
    container = site.container("bare", "--writable", "--no-mount=cwd", image="writable")
    run = srun(site, *container, *jobs.raw(gpus, MOST))
    assert (run.returncode, run.stdout.split()) == (0, [str(CAP)]), run.stderr
    assert {path: path.lstat().st_size for path in image.rglob("*")} == before


@however_isolated
def test_an_image_sees_its_own_search_paths_and_has_the_layers(site, gpus, options):
    check_own_paths(srun(site, *site.container("bare", *options, image="own-paths"), *jobs.report(gpus)))


def test_each_step_of_a_batch_job_takes_its_own_cap_in(site):
    site.cluster.configure("")
    show = ["/bin/sh", "-c", "echo ${SHARDGUARD_LIMIT_MB:-none} $(grep -om1 libshardguard.so /proc/$$/maps)"]
    line = shlex.join([*site.container("bare", "--cleanenv"), *show])
    script = f"{line}\nsrun --gres=shard:1 {line}\nsrun --shardguard=off {line}"
    output = site.cluster.sbatch(script, "--gres=shard:2", "--shardguard=quiet")
    assert output.splitlines() == ["7680 libshardguard.so", "3584 libshardguard.so", "none"]


@pytest.mark.parametrize(
    ("env", "options"),
    [
        ({"APPTAINER_MOUNT": "type=bind,src=/etc/passwd,dst=/mine"}, []),
        ({"APPTAINER_MOUNT": 'type=bind,"src=/etc/passwd",dst=/mine,ro,readonly\n'}, []),
        ({"APPTAINER_BIND": "/etc/passwd:/mine"}, []),
        ({}, ["--mount", "type=bind,src=/etc/passwd,dst=/mine"]),
    ],
)
def test_a_users_own_mounts_stay(site, gpus, env, options):
    command = ["/bin/sh", "-c", 'test -s /mine && exec "$@"', "-", *jobs.raw(gpus, MOST)]
    run = srun(site, *site.container("bare", *options), *command, env=env)
    assert run.stdout.split() == [str(CAP)], run.stderr


def test_a_container_does_not_hand_our_mounts_on(site, gpus):
    """Apptainer lists its binds in APPTAINER_BIND, which a job submitted from inside would inherit."""
    (seen,) = jobs.reports(srun(site, *site.container("bare"), *jobs.report(gpus)))
    assert seen["APPTAINER_BIND"].split(",") == jobs.needed_folders(gpus)
    assert "SHARDGUARD_CARRIED" not in seen


def test_an_instance_and_the_commands_run_in_it_are_held(site, gpus):
    start = site.container("bare", "--cleanenv", verb="instance start")
    apptainer = start[:5]
    inside = [*apptainer, "exec", "--cleanenv", "instance://one", *jobs.raw(gpus, MOST)]
    steps = [[*start, "one"], inside, [*apptainer, "instance", "stop", "--force", "one"]]
    env = {"APPTAINER_CONFIGDIR": str(site.cluster.work / "instances")}
    run = srun(site, "sh", "-c", "\n".join(map(shlex.join, steps)), env=env)
    assert run.stdout.split() == [str(CAP)], run.stderr


def test_a_runscript_is_held(site, gpus):
    site.build("runs", 'true\n%runscript\n    exec "$@"', "--sandbox")
    run = srun(site, *site.container("bare", "--cleanenv", image="runs", verb="run"), *jobs.raw(gpus, MOST))
    assert run.stdout.split() == [str(CAP)], run.stderr


def test_an_image_that_is_built_in_a_shard_job_has_nothing_of_ours(site):
    """Its %post section runs in a container, whose mount points must all exist."""
    definition, image = site.cluster.work / "built.def", site.cluster.work / "built"
    text = DEFINITION.format(links=" ".join(jobs.LINKS), exports="true")
    text = text.replace("%setup\n", '%setup\n    mkdir "$APPTAINER_ROOTFS/usr"\n')
    definition.write_text(text + "%post\n    /bin/touch /made\n")
    definition.chmod(0o644)
    options = ["--bind", "/usr", "--ignore-fakeroot-command", "--sandbox"]
    build = [*site.container("bare")[:5], "build", *options, image, definition]
    run = srun(site, *build, env={"HOME": str(site.cluster.work)})
    assert run.returncode == 0 and (image / "made").exists(), run.stderr
    assert "preloaded" not in run.stderr
    assert not [
        path
        for path in image.rglob("*")
        if path.is_file() and not path.is_symlink() and b"shardguard" in path.read_bytes()
    ]


def test_a_job_without_shards_or_with_an_opt_out_gets_no_mount(site):
    site.cluster.configure("")
    for flags in (["--gres=gpu:1"], ["--gres=shard:1", "--shardguard=off"]):
        run = site.cluster.run("srun", *flags, "env")
        assert run.returncode == 0 and "APPTAINER" not in run.stdout
