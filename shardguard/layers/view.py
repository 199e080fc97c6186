"""The `view` layer: the driver layer's library shows the job a card of its budget's size.

The plan asks for that. This module takes the library and the cap into any Apptainer container that the task
starts, through variables that Apptainer reads, so that the container sees the same card.

Under --writable, Apptainer cannot make a mount point, and a missing one is fatal. So the destinations are two
paths that every Apptainer image has and never uses. A missing source is fatal too, and MPICH hands the first
node's variables to every node, so no source names the node or the step.
packaging/containers/apptainer/environment.sh does the rest inside.
"""

from ..frameworks.target import Target
from ..record import WROTE
from .files import Files
from .ranks import CARRIED

MOUNTS = "APPTAINER_MOUNT"  # scripts often replace APPTAINER_BIND, and seldom this
LIBRARY_INSIDE, START_SCRIPT = "/.singularity.d/actions", "/.singularity.d/env/01-base.sh"
LONGEST_CARRIED = 4096  # a user's longer setting stays behind
# Apptainer's shell evaluates the value, so each unusual byte travels as % and three octal digits.
_ESCAPES = {byte: f"%{byte:03o}" for byte in range(256) if not (byte < 128 and chr(byte).isalnum())}
_ESCAPES.update({ord(plain): plain for plain in "_./-"})


def _mount(source: str, destination: str, options: str = ",ro") -> str:
    quoted = source.replace('"', '""')  # the line is read as CSV
    return f'type=bind,"src={quoted}",dst={destination}{options}'


def _aligned(lines: list[str]) -> str:
    """Apptainer refuses lines that differ in their number of CSV fields, but not a repeated `type=bind`."""
    commas = ["".join(line.split('"')[::2]).count(",") for line in lines]
    return "\n".join(line + ",type=bind" * (max(commas) - own) for line, own in zip(lines, commas))


def _carried(env: dict[str, str]) -> str:
    """What packaging/containers/apptainer/options prints: the step's GPUs and tasks, `--`, and the record."""
    step = [f"{name}={env[name]}" for name in ("CUDA_VISIBLE_DEVICES", "SLURM_GTIDS") if name in env]
    words = [word for word in (*step, "--", *env[WROTE].split(" ")) if len(word) <= LONGEST_CARRIED]
    return " ".join([*words, ""]).encode("utf-8", "surrogateescape").decode("latin-1").translate(_ESCAPES)


def apply(target: Target, files: Files) -> None:
    """This layer comes last, since it copies the record of what the other layers wrote."""
    mounts = [
        _mount(files.library, LIBRARY_INSIDE),
        _mount(f"{files.library}/apptainer/start.sh", START_SCRIPT),
    ]
    if files.ledger:
        state_dir = files.ledger.rsplit("/", 4)[0]  # STATE_DIR/NODE/jobs/ID/ledger
        mounts.append(_mount(state_dir, f"{LIBRARY_INSIDE}/apptainer/state", ""))
    target.set(CARRIED, _carried(target.env))
    target.set(MOUNTS, _aligned([*filter(None, target.env.get(MOUNTS, "").split("\n")), *mounts]))


def audit(target: Target, files: Files) -> dict[str, str]:
    # Apptainer drops the variable as it enters a container.
    is_kept = "APPTAINER_CONTAINER" in target.env or f"dst={START_SCRIPT}" in target.env.get(MOUNTS, "")
    return {"Apptainer containers": "" if is_kept else f"{MOUNTS} has lost shardguard's lines"}
