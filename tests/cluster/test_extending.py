"""A new framework or layer is one module and one row, and two more in the hook if it has patches."""

import json
import shutil
import subprocess

import pytest

from shardguard.installation import Installation
from shardguard.sandbox.cluster import public_folder
from tests.cluster.shorthand import NOTICE, said
from tests.helpers.clusters import CHECKOUT, PYTHON

FRAMEWORK = """
import os

from .target import number


def patch(allocator):
    allocator.limit = os.environ["SHARDGUARD_LIMIT_MB"]


def write_cap(target):
    target.set_limit("MADEUP_FRACTION", target.cap.text, number)
"""
LAYER = """
def apply(target, files):
    target.set("FENCE_MB", str(target.cap.mib))


def audit(target, files):
    return {"fenced programs": "" if "FENCE_MB" in target.env else "FENCE_MB is unset"}
"""


def add_row(path, after, row):
    text = path.read_text()
    assert text.count(after) == 1
    path.write_text(text.replace(after, after + row))


@pytest.fixture(scope="module")
def extended(installation):
    """An installation that has rebuilt itself with those two modules."""
    folder = public_folder("shardguard-extended-")
    copy = Installation(shutil.copytree(installation.prefix, folder / "prefix"))
    package = copy.packages / "shardguard"
    (package / "frameworks/madeup.py").write_text(FRAMEWORK)
    add_row(package / "frameworks/table.py", "from . import ", "madeup, ")
    row = 'Framework("MadeUp", ("MADEUP_FRACTION",), madeup.write_cap, {}),'
    add_row(package / "frameworks/table.py", "HOOKED = [", row)
    add_row(package / "hook/__init__.py", "import sys\n", "from ..frameworks import madeup\n")
    add_row(package / "hook/__init__.py", "PATCHES = {", '"madeup.allocator": madeup.patch,')
    add_row(package / "hook/site/sitecustomize.py", '"tensorflow", "cupy"', ', "madeup"')
    (package / "layers/fence.py").write_text(LAYER)
    add_row(package / "layers/apply.py", "from . import ", "fence, ")
    add_row(package / "layers/apply.py", "MODULES = {", '"fence": fence, ')
    add_row(package / "settings.py", 'LAYERS = ("env", "python", "driver", "view"', ', "fence"')
    subprocess.run([copy.command, "build"], check=True, cwd=CHECKOUT, stdout=subprocess.DEVNULL)
    yield copy
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def shared_cluster(start_module_cluster, extended):
    cluster = start_module_cluster(installation=extended)
    (cluster.work / "madeup").mkdir(mode=0o755)
    (cluster.work / "madeup/__init__.py").write_text("from . import allocator")
    (cluster.work / "madeup/allocator.py").write_text("limit = None")
    return cluster


def python(cluster, program):
    return cluster.run("srun", "--gres=shard:1", PYTHON, "-c", program).stdout.strip()


def audited(cluster, program, *changes):
    result = cluster.run("srun", "--gres=shard:1", "env", *changes, "shardguard", "explain", "--json")
    (found,) = (entry for entry in json.loads(result.stdout)["programs"] if entry["program"] == program)
    return found["layers"], found["changes"]


@pytest.mark.parametrize("layers", ["env", "env,python"])
def test_a_new_framework_gets_its_variable(cluster, layers):
    cluster.configure(f"gpu_memory=16G layers={layers}")
    step = cluster.srun("--gres=shard:1")
    assert step.env["MADEUP_FRACTION"] == "0.21875"


def test_its_variable_is_taken_back_in_an_inner_step_that_opts_out(cluster):
    assert "MADEUP" not in cluster.sbatch("srun --shardguard=off env", "--gres=shard:1")


def test_the_hook_patches_it_when_it_is_imported(cluster):
    assert python(cluster, "import madeup; print(madeup.allocator.limit)") == "3584"


@pytest.mark.parametrize(("default", "result"), [("0.1", "0.1"), ("0.9", "0.21875")])
def test_setdefault_works_on_its_variable(cluster, default, result):
    assert (
        python(cluster, f"import os; print(os.environ.setdefault('MADEUP_FRACTION', '{default}'))") == result
    )


def test_explain_audits_it(cluster):
    cluster.configure("gpu_memory=16G layers=env,python,driver")
    assert audited(cluster, "MadeUp") == (["env", "python", "driver"], [])
    cluster.configure("gpu_memory=16G layers=env,python")  # the library would put the hook back
    changes = ["MADEUP_FRACTION allows more than the cap", "PYTHONPATH has lost the hook"]
    assert audited(cluster, "MadeUp", "MADEUP_FRACTION=1", "PYTHONPATH=") == ([], changes)


def test_a_new_layer_is_applied_described_and_audited(cluster):
    cluster.configure("gpu_memory=16G layers=env,fence")
    step = cluster.srun("--gres=shard:1")
    assert step.env["FENCE_MB"] == "3584"
    assert said(step.stderr) == [NOTICE]  # without this layer it would give the cap of each process
    assert audited(cluster, "fenced programs", "-uFENCE_MB") == ([], ["FENCE_MB is unset"])
