"""Coverage-guided fuzzing of the Python parsers:

python -m tests.robustness.fuzz.parsers NAME [libFuzzer's flags]

Each target may refuse its input in the way that it documents, and in no other. Needs atheris.
"""

import contextlib
import ctypes
import functools
import io
import os
import subprocess
import sys
import time

import atheris

with atheris.instrument_imports(include=["shardguard"]):
    from shardguard import option, policy
    from shardguard.errors import SettingError, ShareError, SlurmError
    from shardguard.frameworks import alloc_conf
    from shardguard.inventory import gres_report, inventory, slurmd
    from shardguard.inventory.device import Device
    from shardguard.launch import measuring
    from shardguard.launch.beginning import Prepared
    from shardguard.launch.facts import Facts
    from shardguard.launch.server import INVENTED_FACTS, InventedTask, Server
    from shardguard.plan import Plan
    from shardguard.settings import Settings
    from shardguard.sizing import receipt as receipts
    from shardguard.sizing.setup_sizes import parse_probe
    from shardguard.slurm import allocation, gres, sacct, scontrol
    from shardguard.slurm.job import Step
    from shardguard.state import account, ledger, records
    from shardguard.state.readings import Readings
    from shardguard.usage import noted, page, prometheus, rows
    from shardguard.usage.report import Report
    from tests.helpers.cache import cache_dir
    from tests.helpers.clusters import CHECKOUT
    from tests.robustness.fuzz import seeds
    from tests.unit.helpers import decide, job
    from tests.unit.test_usage import NoCards, line, run_of


def settings(text):
    with contextlib.suppress(SettingError):
        Settings(text.split(" "))


@functools.cache
def _option_in_c():
    library = cache_dir("fuzzers") / "option.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, CHECKOUT / "spank/option.c"], check=True)
    loaded = ctypes.CDLL(library)
    loaded.option_is_valid.restype = ctypes.c_bool
    return loaded


def option_values(text):
    """C and Python must agree."""
    text = text.partition("\0")[0]
    request, in_c, data = option.parse(text), _option_in_c(), text.encode("utf-8", "surrogateescape")
    assert in_c.option_is_valid(data) == bool(request)


def _launch(record, variables):
    """A step's whole policy. It must answer, with a cap or a fault, in lines that are safe to print."""
    facts = Facts(INVENTED_FACTS + b"word=shards_per_gpu=4\0")
    prepared = Prepared("/ledger", "", lambda: (records.decode(record), ""))
    request = "\0".join(["0", *filter(None, variables), "\0"]).encode("utf-8", "surrogateescape")
    with open(os.memfd_create("task"), "r+b") as task:
        os.pwrite(task.fileno(), request, 0)
        Server("/lib", facts, prepared).answer(task.fileno(), InventedTask)
        reply = os.pread(task.fileno(), 1 << 20, len(request))
    assert reply.endswith(b"\0\0")
    for part in reply.decode("utf-8", "surrogateescape").split("\0"):
        assert part.isprintable() or not part.startswith(("U", "A", "!"))


def job_record(text):
    _launch(text, ["SLURM_SHARDS_ON_NODE=1", "SLURM_STEP_GPUS=0"])


def task_message(text):
    _launch(records.EXAMPLE, text.split("\0"))


def receipt(text):
    """A job can write anything into the summaries of its ledger."""
    data = (bytes(8 * ledger.FIRST_SUMMARY) + text.encode("utf-8", "surrogateescape")).ljust(
        ledger.SIZE, b"\0"
    )
    job, facts = records.decode(records.EXAMPLE), Facts(INVENTED_FACTS)
    measured = measuring.measure(facts, job, data, Readings(last=int(time.time())), False)
    for found in filter(None, (account.decode(measured.changed(gpus=1).encode()), account.decode(text))):
        assert receipts.line(found, job, 1 << 29, True).isprintable()


def note(text):
    """Any operator can write a job's SystemComment. The agent's own lines must survive a reading."""
    for found in account.in_note(text):
        assert account.decode(found.encode()).encode() == found.encode()
        assert account.PLAIN.issuperset(found.encode().replace(" ", "").replace("=", ""))
    fields = line(AllocTRES="gres/shard=3", SystemComment=text.replace("\0", ""))
    report = Report("user", 1000, 3000)
    for row in filter(lambda row: row.accounts, sacct.parse([fields], "\0")):
        run = noted.run_of(row, NoCards())
        assert not run.would_do or (not run.refused and run.kind.cap(run.would_do, 1, Settings()) >= run.peak)
        report.add(run)
        rows.write_csv(io.StringIO(), rows.RUN, [rows.of_run(run)])
        page.render(report, report.notes("sacct"))


def slurm_strings(text):
    with contextlib.suppress(ShareError):
        assert all(shards.held > 0 for shards in gres.job_shards(text).values())
    with contextlib.suppress(ShareError):
        gres.node_devices(text)
    with contextlib.suppress(SlurmError):
        gres_report.parse(text)
    slurmd.Slurmd.started_as("slurmd", text.split(" "))
    scontrol.parse(text)


def stored(text):
    kept = inventory.decode(text.encode("utf-8", "surrogateescape"))
    if kept:
        assert inventory.decode(inventory.encode(kept))
    with contextlib.suppress(ValueError):
        plan = Plan.decode(text)
        assert 0 < plan.smallest_cap().fraction <= 1


def environment(text):
    """The whole policy, on what a job can put in its variables."""
    env = dict(zip(seeds.VARIABLES, text.split("\0")))
    for layers in ("layers=env", "layers=env,python,driver"):
        outcome = decide(env, layers)
        assert all(line.isprintable() for line in outcome.lines)
        values, broken = alloc_conf.parse(outcome.env["PYTORCH_ALLOC_CONF"])
        assert not broken
        assert alloc_conf.fraction(values[alloc_conf.FRACTION]) <= 0.21875
        assert policy.without_cap(outcome.env) == policy.without_cap(env)


def step_variables(text):
    env = dict(zip(seeds.STEP_VARIABLES, text.split("\0")))
    devices = [Device(4), Device(0), Device(8)]
    for record in (job("shard:7(4/4,0/0,3/8)"), None):
        for name in ("0", "batch"):
            for gpu in allocation.resolve(Step(7, name, 3), env, record, devices, Settings()).gpus:
                assert Plan.decode("gpu=" + gpu.encode()).gpus[0].encode() == gpu.encode()


def accounting(text):
    """From sacct's fields to the page and the CSV, and the other answers that `usage` and `setup` read."""
    report = Report("user", 10**9, 10**9 + 86400)
    with contextlib.suppress(SlurmError):
        for run in map(run_of, sacct.parse([text], "|")):
            assert bool(run.would_do) != bool(run.doubt)
            assert not run.would_do or run.kind.cap(run.would_do, 1, Settings()) >= run.peak
            report.add(run)
            rows.write_csv(io.StringIO(), rows.RUN, [rows.of_run(run)])
    if report.total["jobs"]:
        assert b"<script" not in page.render(report, report.notes("sacct")).encode()
    with contextlib.suppress(prometheus.PrometheusError):
        prometheus.parse(text.encode("utf-8", "surrogateescape"))
    with contextlib.suppress(SlurmError):
        assert parse_probe(text) > 0


if __name__ == "__main__":
    target = globals()[sys.argv.pop(1)]
    atheris.Setup(
        [*sys.argv, seeds.folder(target.__name__)],
        lambda data: target(data.decode("utf-8", "surrogateescape")),
    )
    atheris.Fuzz()
