"""Keeps an MPI rank on its own node's plan. guard/process.c reads the same variables.

MPICH's mpiexec starts a step on every node, and then overwrites each rank's variables with its own, which are
the first node's. Only names that mpiexec does not have survive. So in a job of several nodes, step N also has
SHARDGUARD_PLAN_N and SHARDGUARD_LEDGER_N. Those of a later step than SHARDGUARD_PLAN's take its place.
The hook loads this module into jobs, so it runs on Python 3.6.
"""

from ..plan import LEDGER, VARIABLE, Plan

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

PASSED = "APPTAINERENV_"  # a variable with this prefix gets past Apptainer's --cleanenv
CARRIED = PASSED + "SHARDGUARD_CARRIED"  # the `view` layer's


def _number(step: str) -> int:
    """-1 for `batch` and the like."""
    return int(step) if 0 < len(step) <= 10 and not step.strip("0123456789") else -1


def is_copy(name: str) -> bool:
    stem, _, step = name.rpartition("_")
    return stem.endswith((VARIABLE, LEDGER)) and _number(step) >= 0


def add_copies(env: "dict[str, str]", plan: Plan, ledger: str) -> None:
    """A job of one node needs none. They stay out of the record, which mpiexec overwrites too."""
    nodes = env.get("SLURM_JOB_NODELIST", "")
    if _number(plan.step) >= 0 and ("," in nodes or "[" in nodes):
        values = {VARIABLE: plan.encode(), LEDGER: ledger}
        for prefix in ("", PASSED) if CARRIED in env else ("",):
            env.update({f"{prefix}{name}_{plan.step}": value for name, value in values.items() if value})


def own_plan(env: "Mapping[str, str]") -> "Plan | None":
    """Raises ValueError where it is damaged."""
    if not env.get(VARIABLE):
        return None
    plan = Plan.decode(env[VARIABLE])
    start = VARIABLE + "_"
    steps = [name[len(start) :] for name in env if name.startswith(start) and env[name]]
    latest = max(steps, key=_number, default="")
    return Plan.decode(env[start + latest]) if _number(latest) > _number(plan.step) else plan
