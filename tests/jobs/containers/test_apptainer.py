"""A real, unprivileged Apptainer under real srun, over the simulated GPU."""

import json
import os
import re
import shlex
import shutil
import subprocess

import pytest

from tests.helpers.prepared import prepared
from tests.helpers.quick import slow
from tests.jobs.containers import jobs
from tests.jobs.frameworks import environments
from tests.jobs.frameworks.cases import CAP, MOST

VERSION = "1.4.5"
# The recipes are for lines without the view layer.
WITH_DRIVER, WITHOUT_DRIVER = "layers=env,python,driver", "layers=env,python"
# The tests' installation is under /tmp, which must not come into a container by itself.
CONFIGURATION = "mount tmp = no\nmount home = no\nbind path = /etc/hosts\n"
DEFINITION = """\
Bootstrap: scratch
%setup
    for name in {links}; do ln -s usr/$name "$APPTAINER_ROOTFS/$name"; done
    touch "$APPTAINER_ROOTFS/etc/passwd" "$APPTAINER_ROOTFS/etc/group"
%environment
    {exports}
"""
OWN_PATHS = (
    "export PYTHONPATH=/opt/app:/opt/lib LD_PRELOAD=libm.so.6 PYTORCH_ALLOC_CONF=max_split_size_mb:512"
)


def _install(prefix):
    assert shutil.which("micromamba"), "these tests need micromamba"
    create = ["micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", f"apptainer={VERSION}"]
    subprocess.run(create, check=True)


class Site:
    """A cluster with Apptainer, and the ways to start a container on it."""

    def __init__(self, cluster, gpus, folder, recipes):
        self.cluster, self.folder, self.recipes = cluster, folder, recipes / "apptainer"
        self.bin = prepared(f"apptainer-{VERSION}", _install) / "bin"
        self.binds = ["--bind", ",".join(jobs.needed_folders(gpus))]
        lines = (self.recipes / "apptainer.conf").read_text()
        lines = lines.replace("#bind path = /run/shardguard", f"bind path = {cluster.state_dir}")
        for name, text in (("plain.conf", CONFIGURATION), ("site.conf", CONFIGURATION + lines)):
            (folder / name).write_text(text)
            (folder / name).chmod(0o644)
        self.build("plain", "true", "--sandbox")
        self.build("own-paths", OWN_PATHS, "--sandbox")
        self.build("plain.sif", "true")

    def build(self, name, exports, *options):
        definition = self.folder / f"{name}.def"
        definition.write_text(DEFINITION.format(links=" ".join(jobs.LINKS), exports=exports))
        build = [self.bin / "apptainer", "-q", "build", *options, self.folder / name, definition]
        env = {"PATH": f"{self.bin}:{os.defpath}", "HOME": str(self.folder)}
        subprocess.run(build, env=env, check=True, umask=0o022)

    def path(self, wrapper):
        folders = [self.recipes / "bin"] * wrapper + [self.bin, self.cluster.environment()["PATH"]]
        return ":".join(map(str, folders))

    def container(self, way, *options, image="plain", verb="exec", program="apptainer"):
        """The words that start one. `way` is `bare`, `conf`, `wrapper` or `both`."""
        conf = self.folder / ("site.conf" if way in ("conf", "both") else "plain.conf")
        start = ["env", f"PATH={self.path(way in ('wrapper', 'both'))}", program, "--config", str(conf)]
        return [*start, *verb.split(), *self.binds, *options, str(self.folder / image)]

    def srun(self, *command, settings=WITHOUT_DRIVER, **options):
        self.cluster.configure(settings)
        return self.cluster.run("srun", "--gres=shard:1", *command, **options)


@pytest.fixture(scope="module")
def site(start_module_cluster, gpus, folder, recipes):
    return Site(start_module_cluster(gpus=gpus), gpus, folder, recipes)


WAYS = [("conf",), ("wrapper", "--cleanenv")]
WAYS += [pytest.param(way, marks=slow) for way in [("wrapper",), ("wrapper", "--containall"), ("both",)]]
every_way = pytest.mark.parametrize("way", WAYS, ids=" ".join)


def test_without_a_recipe_an_old_pytorch_escapes(site, gpus):
    assert jobs.held(site.srun(*site.container("bare"), *jobs.torch(gpus))) == MOST


@every_way
def test_the_hook_holds_an_old_pytorch(site, gpus, way):
    assert jobs.held(site.srun(*site.container(*way), *jobs.torch(gpus))) == CAP


def test_the_hook_holds_in_a_sif_image(site, gpus):
    container = site.container("wrapper", "--unsquash", image="plain.sif")  # /dev/fuse may be root's alone
    assert jobs.held(site.srun(*container, *jobs.torch(gpus))) == CAP


@every_way
def test_processes_inside_and_outside_share_the_jobs_budget(site, gpus, way):
    inside = [*site.container(*way), *jobs.raw(gpus, MOST)]
    run = site.srun(*jobs.raw(gpus, 1024), *inside, settings="layers=driver")
    assert run.stdout.split() == ["1024", str(jobs.BUDGET - 1024 - 2 * jobs.CONTEXT)], run.stderr
    assert "ledger" not in run.stderr


def test_an_unbound_library_is_an_error_line_per_command_and_the_recipe_ends_that(site):
    """https://github.com/apptainer/apptainer/issues/2537: an error line for each command."""
    commands = ["/bin/sh", "-c", "/bin/true; /bin/true"]
    bare = site.srun(*site.container("bare"), *commands, settings=WITH_DRIVER)
    assert bare.returncode == 0
    assert bare.stderr.count("libshardguard.so' from LD_PRELOAD cannot be preloaded") >= 3
    for way in ("conf", "wrapper"):
        bound = site.srun(*site.container(way), *commands, settings=f"{WITH_DRIVER} quiet=yes")
        assert (bound.returncode, bound.stderr) == (0, "")


def test_without_the_library_the_job_runs_and_the_env_layer_still_holds_it(site, gpus):
    bare = site.container("bare")
    assert site.srun(*bare, *jobs.raw(gpus, MOST), settings=WITH_DRIVER).stdout.split() == [str(MOST)]
    assert jobs.held(site.srun(*bare, *jobs.torch(gpus, environments.NEW_TORCH), settings=WITH_DRIVER)) == CAP


def test_status_sees_the_overrun_of_a_container_without_the_library(site, gpus):
    site.cluster.configure("layers=driver")
    greedy = [*site.container("bare"), *jobs.raw(gpus, MOST), "cat"]
    with site.cluster.popen("srun", "--gres=shard:1", *greedy, stdin=subprocess.PIPE) as job:
        assert job.stdout.readline().strip() == str(MOST)
        status = site.cluster.run("shardguard", "status", "--json", user="root")
        job.communicate()
    (found,) = json.loads(status.stdout)["gpus"][0]["jobs"]
    assert (found["used_bytes"], found["over"]) == ((MOST + jobs.CONTEXT) << 20, True)


def test_a_writable_container_still_starts(site):
    site.build("writable", "true", "--sandbox")
    (site.folder / "writable/usr").mkdir()
    for way in ("conf", "wrapper"):
        start = site.container(way, image="writable")[:6]
        run = site.srun(*start, "--bind", "/usr", "-w", "--no-mount=cwd", site.folder / "writable", "true")
        assert run.returncode == 0, run.stderr
    assert "a --writable container gets neither" in run.stderr
    assert site.srun(*site.container("wrapper", "--nv"), "echo", "-w").stderr.count("--writable") == 0


def test_a_ledger_that_has_gone_does_not_stop_the_container(site, gpus):
    inside = ["env", "SHARDGUARD_LEDGER=/gone", *site.container("wrapper"), *jobs.raw(gpus, MOST)]
    run = site.srun(*inside, settings="layers=driver")
    assert run.stdout.split() == [str(jobs.BUDGET - jobs.CONTEXT)]
    assert run.stderr.count("cannot use the job's ledger") == 1


@every_way
def test_an_image_sees_its_own_search_paths_and_has_the_layers(site, gpus, way):
    run = site.srun(*site.container(*way, image="own-paths"), *jobs.report(gpus), settings=WITH_DRIVER)
    check_own_paths(run)


def check_own_paths(run):
    (seen,) = jobs.reports(run)
    assert seen["has"] == ["hook", "library"]
    assert (seen["PYTHONPATH"], seen["LD_PRELOAD"]) == ("/opt/app:/opt/lib", "libm.so.6")
    assert seen["PYTORCH_ALLOC_CONF"] == "max_split_size_mb:512"
    assert seen["sys.path"][:3] == ["", "/opt/app", "/opt/lib"]  # and no working directory is added


@pytest.mark.parametrize(
    ("options", "script", "expected"),
    [
        ([], "", ":/mine"),
        (["--cleanenv"], "", ""),
        (["--env", "PYTHONPATH=/typed"], "", ":/typed"),
        ([], "PYTHONPATH=/replaced", ":/replaced"),
    ],
)
def test_the_users_own_search_path_arrives_as_it_would_have(site, gpus, options, script, expected):
    command = ["env", *script.split(), *site.container("wrapper", *options), *jobs.report(gpus)]
    (seen,) = jobs.reports(site.srun(*command, env={"PYTHONPATH": "/mine"}))
    assert seen["PYTHONPATH"].endswith("/hook/site" + expected)
    (seen,) = jobs.reports(site.srun(*command, env={"PYTHONPATH": "/mine"}, settings=WITH_DRIVER))
    assert (seen.get("PYTHONPATH", ""), seen["has"]) == (expected[1:], ["hook", "library"])


def test_cleanenv_keeps_what_shardguard_wrote_as_text_and_nothing_else(site, gpus):
    odd = "odd:$(id)`id`\"'\\%s%20*é"
    env = {"PYTORCH_ALLOC_CONF": odd, "OTHER": "1"}
    (outside,) = jobs.reports(site.srun(*jobs.report(gpus), env=env, settings=WITH_DRIVER))
    container = site.container("wrapper", "--cleanenv")
    (inside,) = jobs.reports(site.srun(*container, *jobs.report(gpus), env=env, settings=WITH_DRIVER))
    names = {word.partition("=")[0] for word in outside["SHARDGUARD_WROTE"].split()} - {"SHARDGUARD_LEDGER"}
    names |= {"CUDA_VISIBLE_DEVICES", "SLURM_GTIDS"}
    assert odd in outside["PYTORCH_ALLOC_CONF"] and len(names) > 8
    assert {name: inside.get(name) for name in names} == {name: outside.get(name) for name in names}
    assert inside["has"] == outside["has"] == ["hook", "library"]
    assert not {"OTHER", "SHARDGUARD_CARRIED"} & set(inside)


def test_a_huge_setting_stays_behind_and_the_cap_does_not(site, gpus):
    container = site.container("wrapper", "--cleanenv")
    env = {"PYTORCH_ALLOC_CONF": "odd:" + "$" * 100_000}
    (seen,) = jobs.reports(site.srun(*container, *jobs.report(gpus), env=env))
    assert "PYTORCH_ALLOC_CONF" not in seen and seen["SHARDGUARD_LIMIT_MB"] == str(CAP)


def test_each_step_of_a_batch_job_takes_its_own_cap_in(site):
    site.cluster.configure(f"{WITHOUT_DRIVER} quiet=yes")
    show = ["/bin/sh", "-c", "echo ${SHARDGUARD_LIMIT_MB:-none}"]
    line = shlex.join([*site.container("wrapper", "--cleanenv"), *show])
    script = f"{line}\nsrun --gres=shard:1 {line}\nsrun --shardguard=off {line}"
    assert site.cluster.sbatch(script, "--gres=shard:2").split() == ["7680", "3584", "none"]


@pytest.mark.parametrize("way", ["conf", "wrapper"])
def test_a_job_without_shards_gets_the_container_that_it_would_have(site, gpus, way):
    site.cluster.configure(WITH_DRIVER)
    bare, seen = (
        jobs.reports(site.cluster.run("srun", *site.container(each, "-e"), *jobs.report(gpus)))
        for each in ("bare", way)
    )
    assert seen == bare


def test_an_instance_and_the_commands_run_in_it_are_capped(site, gpus):
    start = site.container("wrapper", "--cleanenv", verb="instance start")
    apptainer = start[:5]
    inside = [*apptainer, "exec", "--cleanenv", "instance://one", *jobs.torch(gpus)]
    steps = [[*start, "one"], inside, [*apptainer, "instance", "stop", "--force", "one"]]
    env = {"APPTAINER_CONFIGDIR": str(site.cluster.work / "instances")}
    assert jobs.held(site.srun("sh", "-c", "\n".join(map(shlex.join, steps)), env=env)) == CAP


def test_the_wrapper_passes_other_verbs_through_and_says_where_apptainer_is_missing(site):
    for name in ("apptainer", "singularity"):
        run = site.srun("env", f"PATH={site.path(True)}", name, "version", settings="quiet=yes")
        assert (run.stdout.startswith(VERSION), run.stderr) == (True, "")
    alone = site.srun("env", f"PATH={site.recipes}/bin:{site.recipes}/bin", "apptainer", "version")
    assert alone.returncode == 127 and "finds no real apptainer on PATH" in alone.stderr


@pytest.mark.parametrize("engine", ["apptainer", "singularity"])
def test_the_nextflow_options_cap_a_container_that_is_started_as_nextflow_does(site, gpus, recipes, engine):
    """Nextflow itself does not run here. This is the line that its SingularityBuilder writes for a task."""
    site.cluster.configure(f"{WITH_DRIVER} quiet=yes")
    text = (recipes / "nextflow.config").read_text()
    options = re.search(rf"^{engine}\.runOptions = '(.*)'$", text, re.M)[1]
    launch = f'set +u; env - PATH="$PATH" {engine} --config {site.folder}/plain.conf exec --no-home --pid '
    launch += shlex.join(site.binds)
    task = f"{site.folder}/plain {shlex.join(jobs.raw(gpus, MOST))} 2>/dev/null"
    script = f"PATH={site.path(False)}\n{launch} {task}\n{launch} {options} {task}"
    assert site.cluster.sbatch(script, "--gres=shard:1").split() == [str(MOST), str(CAP)]
