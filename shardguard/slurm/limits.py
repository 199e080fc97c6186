"""The most shards that a job's QOS, its partition's QOS and its association let it ask for.

Slurm accepts a change beyond them, as does its will-run test, and then leaves the job pending for ever.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

UNSET = (1 << 64) - 2  # NO_VAL64; INFINITE64 is above it
# Each limit's field in a QOS and in an association, and whether it counts the shards of all of a job's nodes.
FIELDS = (
    ("max_tres_pn_ctld", "max_tres_pn_ctld", False),
    ("max_tres_pj_ctld", "max_tres_ctld", True),
    ("grp_tres_ctld", "grp_tres_ctld", True),
    ("max_tres_pu_ctld", "", True),
    ("max_tres_pa_ctld", "", True),
)


def per_node(qos: list[Any], associations: list[Any], tres: list[int], nodes: int) -> int:
    """Of slurmdb's records, the first that sets a limit decides it. `tres` are the shards' indices there."""
    factor = next((record.limit_factor for record in qos if 0 < record.limit_factor < 1 << 31), 1)
    most = UNSET
    for of_qos, of_association, is_total in FIELDS:
        arrays = [(getattr(record, of_qos), 1) for record in qos]
        arrays += [(getattr(record, of_association), factor) for record in associations if of_association]
        for index in tres:
            found = (int(array[index] * scale) for array, scale in arrays if array and array[index] < UNSET)
            most = min(most, next(found, UNSET) // (nodes if is_total else 1))
    return most
