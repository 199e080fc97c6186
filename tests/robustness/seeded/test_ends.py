"""Generated jobs through real Slurm and slurmdbd, with the simulated cards' own peaks as the judge.

make test SUITE=seeded [SEED=1] [JOBS=240]

Slurm samples nothing here and records no GRES, so all that `usage` knows is from the notes.
"""

import collections
import csv
import io
import os
import re
import time
from typing import NamedTuple

import pytest

from tests.commands.running import MIB, report, shardguard
from tests.helpers.quick import QUICK
from tests.robustness.seeded import jobs, lanes
from tests.site.accounting.cluster import AccountingCluster

SEED = int(os.environ.get("SEED") or (4596 if QUICK else 1))  # whose first 32 jobs are of every kind
COUNT = int(os.environ.get("JOBS") or (32 if QUICK else 240))
RECEIPT = re.compile(r"would do \(--gres=(\S+)\)")
SLURM_CONF = {"JobAcctGatherType": "", "AccountingStorageTRES": "", "MinJobAge": 3600}


class Ended(NamedTuple):
    name: str
    job: jobs.Job
    outcome: lanes.Outcome
    runs: list[dict[str, str]]  # its rows of `usage --by job --csv`
    logged: list[str]  # its accounts in slurmd's log

    @property
    def advice(self):
        """Every request that a receipt or `usage` has said would do."""
        return {*RECEIPT.findall(self.outcome.output), *(run["would_do_gres"] for run in self.runs)} - {""}

    def __repr__(self):
        keys = ("state", "peak_bytes", "would_do_gres", "no_advice", "ran_into_cap")
        runs = [[run[key] for key in keys] for run in self.runs]
        facts = f"{self.job[:4]}, job {self.outcome.id}, card's peak {self.outcome.peak}, {runs}"
        return f"\n{self.name}: {facts}\n{self.job.script}{self.outcome.output}{self.logged}"


@pytest.fixture(scope="module")
def cluster(installation):
    with AccountingCluster(installation, "", lanes.NODES, SLURM_CONF, context_mib=jobs.CONTEXT) as cluster:
        (cluster.work / "bare").write_text(jobs.BARE)
        (cluster.work / "bare").chmod(0o755)
        yield cluster


@pytest.fixture(scope="module")
def ended(cluster):
    generated = {f"job{n}": job for n, job in enumerate(jobs.generate(SEED, COUNT))}
    outcomes = lanes.run_all(
        cluster, {name: (job, f"shard::{job.shards}") for name, job in generated.items()}
    )
    runs, deadline = {}, time.monotonic() + 90
    while time.monotonic() < deadline and not all(
        runs.get(name) and runs[name][-1]["state"] != "REQUEUED" for name in generated
    ):
        time.sleep(3)
        table = shardguard(cluster, "usage", "--since=3d", "--by=job", "--csv", user="root").stdout
        runs = collections.defaultdict(list)
        for run in sorted(csv.DictReader(io.StringIO(table)), key=lambda run: int(run["start"])):
            runs[run["name"]].append(run)
    cluster.report = report(cluster, "usage", "--since=3d", user="root")
    print(f"\nseed {SEED}: {COUNT} jobs, {dict(collections.Counter(job.fate for job in generated.values()))}")
    logged = collections.defaultdict(list)
    for account in (account for node in cluster.nodes for account in cluster.accounts(node)):
        logged[str(account.job)].append(account.encode())
    return [
        Ended(name, job, outcomes[name], runs[name], logged[outcomes[name].id])
        for name, job in generated.items()
    ]


def none(faults):
    if faults:
        pytest.fail("".join(map(repr, faults)), pytrace=False)


def test_the_jobs_did_what_they_were_made_to_do(ended):
    none([one for one in ended if ("out of memory after" in one.outcome.output) != one.job.is_refused])
    none([one for one in ended if (one.outcome.peak == 0) != (one.job.fate == "idle")])
    none(
        [one for one in ended if (one.outcome.peak > one.job.shards * jobs.SHARD) != (one.job.fate == "over")]
    )


def test_every_job_is_on_record_with_the_cards_peak(ended):
    def peak(one):
        return max((int(run["peak_bytes"] or -1) for run in one.runs), default=-1)

    none([one for one in ended if peak(one) != one.outcome.peak * MIB])


def test_the_report_counts_exactly_the_jobs_that_were_refused(cluster, ended):
    none(
        [one for one in ended if any(run["ran_into_cap"] == "True" for run in one.runs) != one.job.is_refused]
    )
    assert cluster.report["total"]["ran_into_cap_jobs"] == sum(one.job.is_refused for one in ended) > 0


@pytest.mark.parametrize(
    ("fate", "verdict", "key"), [("idle", "idle", "idle"), ("over", "over", "over_budget")]
)
def test_it_counts_exactly_the_idle_jobs_and_those_over_budget(cluster, ended, fate, verdict, key):
    none(
        [one for one in ended if any(run["verdict"] == verdict for run in one.runs) != (one.job.fate == fate)]
    )
    assert cluster.report["total"][f"{key}_jobs"] == sum(one.job.fate == fate for one in ended)


def test_nine_in_ten_of_the_whole_oversized_jobs_are_advised_fewer_shards(ended):
    oversized = [one for one in ended if one.job.is_whole_and_oversized]
    assert any(RECEIPT.search(one.outcome.output) for one in oversized), "no receipt is being judged"
    advised = {one.name: one.runs[-1]["would_do_shards"] for one in oversized}
    missed = [one for one in oversized if int(advised[one.name] or jobs.SHARDS) >= one.job.shards]
    print(f"\n{len(oversized) - len(missed)} of {len(oversized)} whole, oversized jobs were advised")
    print(
        *(
            f"  not {one.job[:4]}: {[run['no_advice'] for run in one.runs]} {one.logged[-1:]}\n"
            for one in missed
        ),
        sep="",
    )
    assert oversized and len(missed) * 10 <= len(oversized)


def shards(gres):
    return int(gres.rpartition(":")[2]) if gres.startswith("shard") else jobs.SHARDS


def test_no_job_runs_out_of_memory_with_the_request_that_it_was_given(cluster, ended):
    """An escape is never refused, so the card's peak must be within the budget too."""
    given = [(one, gres) for one in ended for gres in sorted(one.advice)]
    for one in (one for one in ended if one.job.is_refused):
        answer = report(cluster, "usage", one.outcome.id)
        assert answer["ran_into_cap"] and answer["at_least_gres"], (one, answer)
        given.append((one, answer["at_least_gres"]))
    requests = {f"again{n}": (one.job, gres) for n, (one, gres) in enumerate(given)}
    outcomes = lanes.run_all(cluster, requests, again=True)
    states = cluster.run("squeue", "-h", "-tall", "-o", "%j=%t", user="root").stdout.split()
    print(f"\n{len(given)} jobs ran again")
    faults = []
    for name, (one, gres) in zip(requests, given):
        again = outcomes[name]
        fits = again.peak <= shards(gres) * jobs.SHARD and "out of memory" not in again.output
        if not fits or f"{name}=CD" not in states:
            faults.append((one, gres, again))
    none(faults)
