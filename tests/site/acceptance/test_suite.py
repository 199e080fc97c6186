"""The installed acceptance suite, under real ReFrame, with real frameworks on simulated GPUs."""

import json
import runpy
import subprocess
import sys
import time

import pytest

from tests.helpers.clusters import PYTHON
from tests.helpers.prepared import prepared
from tests.helpers.quick import slow
from tests.helpers.simgpu import SimulatedGpus
from tests.jobs.frameworks import environments

VERSION = "4.10.4"
FRAMEWORKS = {"pytorch": environments.OLD_TORCH, "jax": "jax", "tensorflow": "tensorflow"}
KINDS = ("OneTaskIsCapped", "RanksDivideTheShare", "OptOutFollowsThePolicy", "NeighbourSurvives")
SMOKE = "ShardJobIsToldItsCap"


def _install(venv):
    subprocess.run([PYTHON, "-m", "venv", "--without-pip", venv], check=True)
    pip = [sys.executable, "-m", "pip", "--python", venv / "bin/python", "install", "--quiet"]
    subprocess.run([*pip, f"reframe-hpc=={VERSION}"], check=True)


def site_configuration(suite, pythons, facts):
    """The example, with the sandbox's facts in place of its own."""
    site = runpy.run_path(str(suite / "example_site.py"))["site_configuration"]
    (system,) = site["systems"]
    (partition,) = system["partitions"]
    system["modules_system"] = "nomod"
    partition.update(scheduler="squeue", access=["--partition=gpu"], environs=list(pythons), max_jobs=4)
    partition["extras"]["shardguard"].update({"gpu_memory_mib": 16384, "shards_per_gpu": 4, **facts})
    site["environments"] = [
        {"name": each["name"], "features": each["features"], "extras": {"python": pythons[each["name"]]}}
        for each in site["environments"]
        if each["name"] in pythons
    ]
    site["general"] = [{"poll_rate_min": 2}]
    return site


@pytest.fixture
def reframe(start_cluster, installation, public_path):
    program = prepared(f"reframe-{VERSION}", _install) / "bin/reframe"
    suite = installation.prefix / "share/shardguard/acceptance"
    gpus = SimulatedGpus(public_path / "gpus", [16384] * 4)
    cluster = start_cluster(gpus=gpus)

    def run(*options, settings="", pythons=None, **facts):
        """The finished command. Its `cases` map "Test framework" to the result and its reason."""
        cluster.configure(settings)
        pythons = pythons or {name: environments.python(each) for name, each in FRAMEWORKS.items()}
        configuration, report = public_path / "sandbox_site.py", cluster.work / f"{time.monotonic_ns()}.json"
        configuration.write_text(f"site_configuration = {site_configuration(suite, pythons, facts)}")
        configuration.chmod(0o644)
        command = [program, "-C", configuration, "-c", suite / "checks.py", f"--report-file={report}"]
        result = cluster.run(*command, "--nocolor", *options, env={"TMPDIR": str(cluster.work)}, timeout=600)
        cases = json.loads(report.read_text())["runs"][0]["testcases"] if report.exists() else []
        result.cases = {
            case["display_name"].replace("%framework=", ""): (case["result"], case.get("fail_reason") or "")
            for case in cases
        }
        result.results = {name: outcome for name, (outcome, _) in result.cases.items()}
        return result

    return run


def test_each_test_and_each_framework_passes_with_the_plugin(reframe):
    run = reframe("--run", "--tag=smoke|pytorch|single")
    expected = [SMOKE, *(f"{kind} pytorch" for kind in KINDS), f"{KINDS[0]} jax", f"{KINDS[0]} tensorflow"]
    assert run.results == dict.fromkeys(expected, "pass"), run.stdout
    assert run.returncode == 0


def test_the_suite_passes_without_the_library(reframe):
    run = reframe("--run", "--tag=smoke|pytorch", settings="layers=env,python", layers="env,python")
    assert run.results == dict.fromkeys([SMOKE, *(f"{kind} pytorch" for kind in KINDS)], "pass"), run.stdout


@slow
def test_the_whole_suite_passes_with_the_plugin(reframe):
    run = reframe("--run")
    expected = [SMOKE, *(f"{kind} {framework}" for kind in KINDS for framework in FRAMEWORKS)]
    assert run.results == dict.fromkeys(expected, "pass"), run.stdout
    assert run.returncode == 0


def test_without_the_plugin_each_test_fails_for_its_own_reason(reframe):
    run = reframe("--run", "--tag=smoke|pytorch", settings=None)
    reasons = {
        SMOKE: "is the plugin enabled?",
        "OneTaskIsCapped pytorch": "a task took 5376 MiB, and its cap should be 3584 MiB",
        "RanksDivideTheShare pytorch": "its cap should be 1536 MiB",
        "OptOutFollowsThePolicy pytorch": "0 of 1 tasks finished",
        "NeighbourSurvives pytorch": "the neighbour was refused memory at 0 MiB",
    }
    assert run.results == dict.fromkeys(reasons, "fail"), run.stdout
    assert {
        name: run.cases[name][1] for name, reason in reasons.items() if reason not in run.cases[name][1]
    } == {}
    assert run.returncode == 1


def test_tags_select_tests(reframe):
    for tags, expected in (
        (["jax"], [f"{kind} jax" for kind in KINDS]),
        (["neighbour"], [f"NeighbourSurvives {framework}" for framework in FRAMEWORKS]),
        (["tensorflow", "ranks|optout"], [f"{kind} tensorflow" for kind in KINDS[1:3]]),
    ):
        run = reframe("--dry-run", *(f"--tag={tag}" for tag in tags))
        listed = [line for line in run.stdout.splitlines() if line.startswith("[ DRY ")]
        names = [line.split("] ")[1].split(" /")[0].replace("%framework=", "") for line in listed]
        assert sorted(names) == sorted(expected), run.stdout


def test_a_missing_framework_is_skipped_with_the_reason(reframe):
    run = reframe("--run", "--tag=single", pythons={"jax": PYTHON})
    assert list(run.results.values()) == ["skip"] * 3, run.stdout
    assert f"{PYTHON} cannot find jax in jax" in run.stdout
    assert "tensorflow is not among the features of the environment jax" in run.stdout
    assert run.returncode == 0


@slow
def test_the_opt_out_test_follows_the_sites_policy(reframe):
    for allowed, outcome in ((False, "pass"), (True, "fail")):
        run = reframe("--run", "--tag=optout", "--tag=pytorch", settings="allow_off=no", allow_off=allowed)
        assert list(run.results.values()) == [outcome], run.stdout


@slow
@pytest.mark.parametrize(
    ("facts", "reason"),
    [
        ({"shards_per_gpu": 8}, "the fraction is 0.21875, not 0.09375"),
        ({"shard": 2}, "has the unknown key shard"),
        ({"shards": 3}, "must be from 1 to half of shards_per_gpu"),
    ],
)
def test_wrong_site_facts_fail_with_the_cause(reframe, facts, reason):
    run = reframe("--run", "--tag=smoke", **facts)
    assert run.results == {SMOKE: "fail"} and reason in run.cases[SMOKE][1], run.stdout


@slow
def test_the_suite_passes_with_the_driver_layer_on(reframe):
    layers = "env,python,driver"
    run = reframe("--run", "--tag=pytorch", settings=f"layers={layers}", layers=layers)
    assert list(run.results.values()) == ["pass"] * len(KINDS), run.stdout
