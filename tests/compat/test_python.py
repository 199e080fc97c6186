"""The public Python names exist with their released parameters, and the policy gives the same results."""

import ast
import json
import subprocess

from tests.clusters import PYTHON
from tests.compat.comparing import Growing, Words, as_released
from tests.compat.tasks import with_words

TOP = "budget errors installation messages option plan policy record settings sizes standalone text".split()
# Each module's public names; None for all that it defines.
PUBLIC = {
    "shardguard": None,
    **{f"shardguard.{name}": None for name in TOP},
    "shardguard.hook": {"install"},
    "shardguard.sandbox.cluster": {"Cluster"},
    "shardguard.slurm.allocation": {"resolve", "Allocation", "HeldGpu"},
    "shardguard.slurm.job": None,
    "shardguard.inventory.device": {"Device"},
    "shardguard.layers.apply": {"Files", "apply"},
}
# Where the release defines the names that those modules only import.
HOMES = {
    "shardguard.slurm.allocation": "shardguard.allocation",
    "shardguard.inventory.device": "shardguard.gpus.device",
}


def defined(body):
    """The public names that a module or a class defines, with those of its classes: 'Plan', 'Plan.cap'."""
    for node in body:
        targets = node.targets if isinstance(node, ast.Assign) else [getattr(node, "target", None)]
        names = [
            each.id for target in filter(None, targets) for each in ast.walk(target) if hasattr(each, "id")
        ]
        names += [node.name] if isinstance(node, (ast.FunctionDef, ast.ClassDef)) else []
        for name in names:
            if not name.startswith("_") and name != "TYPE_CHECKING":
                yield name
                if isinstance(node, ast.ClassDef):
                    yield from (f"{name}.{member}" for member in defined(node.body))


def public_names(installed):
    for module, chosen in PUBLIC.items():
        path = installed.packages / HOMES.get(module, module).replace(".", "/")
        source = (path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text()
        for name in defined(ast.parse(source).body):
            if chosen is None or name.partition(".")[0] in chosen:
                yield f"{module}:{name}"


def run(program, installed, *arguments):
    command = [PYTHON, "-I", "-B", program, installed.packages, *arguments]
    return json.loads(subprocess.check_output(command, env={}), object_hook=with_words)


def test_every_released_call_still_binds_the_same_parameters(installations, folder):
    names = list(public_names(installations.released))

    def signatures(installed):
        found = run(folder / "programs/describe.py", installed, *names)
        return {
            name: {
                "positional": dict(enumerate(p for p in entry["parameters"] if "POSITIONAL" in p["kind"])),
                "by name": {p["name"]: p for p in entry["parameters"]},
                "required": [p["name"] for p in entry["parameters"] if p["required"]],
                "bases": Growing(entry["bases"]),
            }
            for name, entry in found.items()
        }

    old = installations.agree(signatures)
    assert list(old) == names and {name.partition(":")[0] for name in names} == set(PUBLIC)
    assert old["shardguard.policy:run"]["required"] == ["env", "allocation", "settings", "flag", "files"]


def test_a_program_that_calls_the_policy_gets_the_same_results(installations, folder):
    def decide(installed):
        results = run(folder / "programs/decide.py", installed)
        results["outcome"]["lines"] = as_released(results["outcome"]["lines"])
        return {**results, "log": Words(results["log"]), "undone": sorted(results["undone"].items())}

    old = installations.agree(decide)
    assert old["cap"]["mib"] == 3072 and old["opted_out"]["decision"]["reason"] == "opted_out"
