"""The command's JSON, exit codes, metrics and flags, and the installed files, are as released."""

import json
import re
import subprocess

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.site.compat.comparing import Growing, Words, portable, said, with_released_default
from tests.site.compat.tasks import Task, with_words

PROSE = ("message", "error", "notes")  # for people; only the type is promised
VOLATILE = ("time", "pids", "pid")
GROWING = ("checks", "programs")


def _promised(entries):
    promised = with_words(entries)
    for key, value in entries.items():
        if key in PROSE + VOLATILE:
            promised[key] = type(value).__name__
        elif key in GROWING and value:
            promised[key] = Growing(value)
    return promised


def answer(cluster, command, **options):
    result = cluster.run(*command.split(), "--json", **options)
    text = portable(cluster, result.stdout) or "null"
    return {"status": result.returncode, "json": json.loads(text, object_hook=_promised)}


@pytest.mark.parametrize(
    ("settings", "command", "status"),
    [
        ("", "shardguard check", 0),
        ("exempt_users=nosuchuser headroom=3G", "shardguard check", 0),
        ("mod=report", "shardguard check", 1),
        (None, "shardguard check", 1),
        ("", "shardguard fit 6G --procs 2", 0),
        ("gpu_memory=8G", "shardguard fit 3G", 0),
        ("", "shardguard fit 1T", 1),
        ("", "shardguard fit lots", 2),
        ("", "shardguard status", 0),
        ("", "shardguard explain 9999", 3),
        ("", "srun --gres=shard:a100:1 shardguard explain", 0),
        ("layers=env,python,driver", "srun --gres=shard:a100:3,shard:t4:1 shardguard explain", 0),
        ("", "srun --gres=shard:a100:1 env PYTHONPATH=/x shardguard explain", 1),
        ("", "srun --gres=shard:a100:1 --shardguard=off shardguard explain", 0),
        ("mode=report", "srun --gres=shard:a100:1 shardguard explain", 0),
    ],
)
def test_a_command_answers_as_released(clusters, settings, command, status):
    def ask(cluster):
        cluster.configure(with_released_default(settings))
        return answer(cluster, command)

    assert clusters.agree(ask)["status"] == status


def test_a_running_job_is_explained_as_released(clusters):
    def explain(cluster):
        job = cluster.hold("--gres=shard:a100:2")
        return [answer(cluster, f"shardguard explain {job} {flag}") for flag in ("", "--exports")]

    plain, exports = clusters.agree(explain)
    assert plain["json"]["fraction"] == float(exports["json"]["variables"]["SHARDGUARD_FRACTION"]) == 0.46875


def metrics(text):
    found = {}
    for family in text_string_to_metric_families(text):
        samples = {f"{each.name}{sorted(each.labels.items())}": each.value for each in family.samples}
        timeless = dict.fromkeys(samples) if "timestamp" in family.name else samples
        found[family.name] = {"type": family.type, "samples": timeless}
    return found


def test_an_overrun_is_measured_logged_and_told_as_released(clusters, folder):
    def measure(cluster):
        task = Task(cluster, ["--gres=shard:a100:1", "-J", "train"], folder / "programs/hold.py")
        assert task.ask(5000) == "0"
        with cluster.gpus.pretend(1, 100, gpu=1):  # a process of no job
            status = answer(cluster, "shardguard status", user="root")
            watch = cluster.run("shardguard", "watch", "--once", user="root")
        return {
            "status": status,
            "exit": watch.returncode,
            "metrics": metrics(watch.stdout),
            "log": Growing(map(Words, said(cluster, watch.stderr))),
            "told": said(cluster, task.end()),
        }

    old = clusters.agree(measure)
    assert old["status"]["json"]["gpus"][0]["jobs"][0]["over"] and "event=overrun" in old["log"][0]
    assert all(family["samples"] for family in old["metrics"].values()) and len(old["metrics"]) >= 15


def test_every_released_command_and_flag_is_still_offered(installations):
    def usage(installed, *command):
        return subprocess.check_output([installed.command, *command, "--help"], text=True)

    commands = re.findall(r"^    (\w+)  ", usage(installations.released), re.MULTILINE)

    def flags(installed):
        # Each flag with the name of its value, if it takes one.
        pattern = r"^  (?:-\w, )?(--[\w-]+)( \S+)?"
        found = {name: re.findall(pattern, usage(installed, *name.split()), re.M) for name in ("", *commands)}
        return {name: {flag: bool(value) for flag, value in pairs} for name, pairs in found.items()}

    assert installations.agree(flags)["watch"]["--cancel-after"]


def test_every_released_file_is_still_installed(installations):
    def files(installed):
        hook = installed.packages / "shardguard/hook/site/sitecustomize.py"  # running jobs name its folder
        paths = [path for path in installed.prefix.rglob("*") if installed.packages not in path.parents]
        paths = [path for path in paths if not re.search("/simulator|/sandbox_loopback.so", str(path))]
        rules = (installed.prefix / "share/shardguard/shardguard.rules.yml").read_text()
        return {
            "modes": {
                str(path.relative_to(installed.prefix)): path.stat().st_mode for path in (*paths, hook)
            },
            "line": installed.conf.read_text().replace(str(installed.prefix), "").split()[:2],
            "alerts": dict.fromkeys(re.findall(r"alert: (\w+)", rules)),
            "build.json": dict.fromkeys(json.loads(installed.manifest.read_text())),
        }

    old = installations.agree(files)
    assert old["line"] == ["optional", "/lib/slurm/spank_shardguard.so"] and old["alerts"]
