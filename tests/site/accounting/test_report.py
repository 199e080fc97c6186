"""The report on the workload."""

import csv
import io
import os
import pty
from html.parser import HTMLParser

import pytest

from shardguard.sandbox.cluster import free_ports
from tests.commands.running import MIB, report, rows, shardguard
from tests.helpers.clusters import OTHER_USER
from tests.site.accounting.workload import HOSTILE_SHOWN

HOUR = "--since=1h"
COUNTS = ("jobs", "no_reading", "over_budget_jobs", "spare_shards_jobs", "fit_shards_jobs")


def counts(answer):
    return {group["name"]: [group[key] for key in COUNTS] for group in answer["groups"]}


def table(history, *flags, **options):
    result = shardguard(history, "usage", HOUR, "--csv", *flags, **{"user": "root", **options})
    assert result.returncode == 0 and "Peaks are sampled" in result.stderr, result.stderr
    return list(csv.DictReader(io.StringIO(result.stdout)))


def changed(history, name, *lines):
    """The variables with which a command reads a slurm.conf that has these further lines."""
    path = history.etc / f"{name}.conf"
    path.write_text((history.etc / "slurm.conf").read_text() + "".join(f"{line}\n" for line in lines))
    return {"SLURM_CONF": str(path)}


@pytest.mark.parametrize(
    ("by", "expected"),
    [
        ("user", {"daemon": [1, 0, 1, 0, 0], "nobody": [19, 1, 3, 6, 1]}),
        ("account", {"biology": [1, 0, 1, 0, 0], "physics": [19, 1, 3, 6, 1]}),
        ("partition", {"gpu": [20, 1, 4, 6, 1]}),
    ],
)
def test_it_answers_the_three_questions_for_each_group(history, by, expected):
    answer = report(history, "usage", "--since=3d", f"--by={by}", user="root", env={"TZ": "XYZ+11"})
    assert (answer["source"], counts(answer)) == ("sacct", expected)


def test_the_hours_to_free_are_the_part_of_the_gpu_that_the_job_did_not_need(history):
    answer = report(history, "usage", HOUR, user="root")
    (job,) = answer["largest"]["fit_shards"]
    hours = (job["end"] - job["start"]) / 3600 * 7 / 8
    assert (job["job"], answer["total"]["fit_shards_gpu_hours"]) == (history.ids["whole"], round(hours, 6))


def test_the_table_names_its_source_and_the_jobs_without_a_reading(history):
    lines = rows(shardguard(history, "usage", HOUR, user="root").stdout)
    assert lines[0].startswith("20 GPU jobs ended") and lines[3].startswith("4 of 17 shard jobs over budget")
    assert lines[6].endswith(f"{history.ids['over']} 1/8 a100 8.78 GiB 5 GiB --gres=shard:a100:3")
    assert "Jobs with no reading: 1 of 20." in lines
    assert "Shard jobs within budget but close to their cap, which may break too: 1." in lines
    assert any(line.startswith("Peaks are sampled every 1 s, from Slurm's accounting") for line in lines)


def test_prometheus_gives_the_same_report_but_cannot_see_a_single_task(history):
    answer = report(history, "usage", "--since=2d", "--prometheus", history.prometheus.url, user="root")
    assert answer["source"] == "prometheus" and history.prometheus.url in answer["notes"][0]
    assert counts(answer) == {"daemon": [1, 0, 1, 0, 0], "nobody": [19, 1, 2, 6, 1]}


def test_a_user_sees_only_what_sacct_shows_from_either_source(history):
    for source in ([], ["--prometheus", history.prometheus.url]):
        jobs = table(history, "--by=job", *source, user=OTHER_USER)
        assert [job["job"] for job in jobs] == [history.ids["over"]]


def test_without_slurmdbd_prometheus_alone_serves_and_private_data_holds(history):
    env = changed(history, "alone", "AccountingStorageType=accounting_storage/none", "PrivateData=jobs")
    source = ["--prometheus", history.prometheus.url]
    jobs = {job["job"]: job for job in table(history, "--by=job", *source, env=env)}
    two_nodes = jobs[history.ids["two_nodes"]]
    facts = [two_nodes[key] for key in ("user", "nodes", "shards", "peak_bytes", "would_do_gres")]
    assert facts == ["nobody", "2", "4", str(5000 * MIB), "shard:a100:2"]
    assert 2 <= int(two_nodes["end"]) - int(two_nodes["start"]) <= 30
    assert [group["name"] for group in table(history, *source, env=env, user=OTHER_USER)] == [OTHER_USER]
    answer = report(history, "usage", history.ids["spare"], HOUR, *source, env=env)
    assert answer["runs"][0]["shards"] == 3 and "watch --publish-names" in answer["notes"][-1]
    report(history, "usage", history.ids["spare"], HOUR, *source, env=env, user=OTHER_USER, status=3)


def test_exempt_jobs_would_not_break(history):
    draft = history.work / "exempt.conf"
    draft.write_text((history.etc / "plugstack.conf").read_text().strip() + " exempt_accounts=Biology\n")
    answer = report(history, "usage", HOUR, "--plugstack", draft, user="root")
    assert counts(answer)["daemon"] == [1, 0, 0, 0, 0] and "site exempts" in " ".join(answer["notes"])


def test_a_login_node_needs_gpu_memory_and_says_so(history):
    draft = history.work / "login.conf"
    draft.write_text("optional spank_shardguard.so state_dir=/dev/null/state gpu_memory=a100:40G note=no\n")
    answer = report(history, "usage", HOUR, "--plugstack", draft, user="root")
    assert answer["no_advice"]["unknown_gpu"] == 3 and "`shardguard setup`" in " ".join(answer["notes"])
    assert counts(answer)["nobody"] == [19, 1, 2, 4, 1]


def test_a_name_is_no_formula_in_the_csv(history):
    names = {job["job"]: job["name"] for job in table(history, "--by=job")}
    assert names[history.ids["whole"]] == f"'{HOSTILE_SHOWN}"


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.links, self.texts = [], [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("href", "src")]

    def handle_data(self, data):
        self.texts.append(data)


def test_the_page_has_its_plots_needs_nothing_else_and_keeps_names_as_text(history):
    path = history.work / "report.html"
    assert shardguard(history, "usage", HOUR, "--html", path, user="root").returncode == 0
    page = Page(path.read_text())
    assert page.tags.count("svg") == 3 and "rect" in page.tags and "script" not in page.tags
    assert {link[0] for link in page.links} == {"#"}
    assert HOSTILE_SHOWN in page.texts and "Jobs with no reading: 1 of 20." in page.texts


def test_a_terminal_sees_progress(history):
    terminal, errors = pty.openpty()
    history.run(history.installation.command, "usage", "--since=2d", stderr=errors)
    assert os.read(terminal, 4096).startswith(b"\rshardguard: read 0 jobs from sacct, 0% of the period")
    os.close(terminal)
    os.close(errors)


@pytest.mark.parametrize(
    ("line", "need"),
    [
        ("JobAcctGatherType=jobacct_gather/none", "JobAcctGatherType=jobacct_gather/cgroup (or linux)"),
        ("AccountingStorageTRES=gres/gpu", "AccountingStorageTRES=gres/gpu,gres/shard"),
        ("AccountingStorageTRES=gres/gpu:a100,gres/shard", "AccountingStorageTRES with a plain gres/gpu"),
        ("JobAcctGatherFrequency=energy=30,task=0", "a JobAcctGatherFrequency with task= above 0"),
        ("JobAcctGatherFrequency=energy=60", "a JobAcctGatherFrequency with task= above 0"),
        ("JobAcctGatherParams=DisableGPUAcct", "JobAcctGatherParams without DisableGPUAcct"),
    ],
)
def test_it_names_just_the_setting_that_is_missing_for_samples(history, line, need):
    notes = report(history, "usage", HOUR, env=changed(history, "lacking", line))["notes"]
    assert notes[0] == f"Slurm records the GPU use of jobs without a note only with: {need}."


def test_a_source_that_does_not_answer_is_an_error_and_not_an_empty_report(history):
    (port,) = free_ports(1)
    env = changed(history, "down", f"AccountingStoragePort={port}")
    assert report(history, "usage", HOUR, env=env, status=3)["error"].startswith("sacct failed: ")
    for url, cause in ((f"http://127.0.0.1:{port}", "refused"), (f"{history.prometheus.url}/graph", "404")):
        error = report(history, "usage", HOUR, "--prometheus", url, status=3)["error"]
        assert error.startswith(f"cannot query Prometheus at {url}") and cause in error
