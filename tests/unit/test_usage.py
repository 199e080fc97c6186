"""From sacct's text to a report, for the jobs and the input that a real cluster is slow to give."""

import csv
import io
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardguard import usage
from shardguard.commands.main import parser
from shardguard.commands.usage_job import array_summary
from shardguard.errors import SlurmError
from shardguard.settings import Settings
from shardguard.sizing.kinds import Kind
from shardguard.slurm import listing, sacct
from shardguard.state.account import NOTE, Account
from shardguard.usage import accounting, noted, page, prometheus, rows, source, steps
from shardguard.usage.cards import Cards
from shardguard.usage.report import QUESTIONS, Report
from shardguard.usage.run import DOUBTS, gpus_per_node, judged
from tests.helpers.clusters import CHECKOUT

MIB = 1 << 20
A100 = Kind("a100", 8, 40960 * MIB, "shard:a100")
# As Slurm 24.11.5 printed them.
REAL = (
    "6+0|6|nobody|65534|physics|normal|gpu|COMPLETED|1798566048|1798566052|4|1||n1|"
    "billing=1,cpu=1,gres/shard=2,node=1|||wrap|1798566048||\n"
    "6+0.0|6.0|||physics|||COMPLETED|1798566048|1798566052|4|1|1|n1|cpu=1,gres/shard=2,node=1|"
    "cpu=00:00:00,gres/gpumem=734003200,gres/gpuutil=0|cpu=00:00:00,gres/gpumem=734003200,gres/gpuutil=0|sh|"
    "1798566048||\n"
)


def line(**fields):
    given = {
        "JobID": "7",
        "JobIDRaw": "7",
        "State": "COMPLETED",
        "Start": 1000,
        "End": 2000,
        "NodeList": "n1",
    }
    given.update(fields)
    return "".join(f"{given.get(name, '')}\0" for name in sacct.FIELDS) + "\n"


def step(mib, total=None, utilization=0, **fields):
    sizes = {} if mib is None else {"TRESUsageInMax": mib, "TRESUsageInTot": total or mib}
    use = {key: f"gres/gpumem={size * MIB},gres/gpuutil={utilization}" for key, size in sizes.items()}
    return line(**{"JobIDRaw": "7.0", **use, **fields})


def run_of(job):
    gpus = gpus_per_node(job, A100)
    return judged(job, A100, steps.reading(job, gpus, 30, A100), gpus, Settings())


WHOLE = {"AllocTRES": "gres/gpu=1"}
TWO_NODES = {"NNodes": 2, "NodeList": "n[1-2]", "AllocTRES": "gres/shard=8"}


@pytest.mark.parametrize(
    ("job", "its_steps", "peak", "verdict", "advice"),
    [
        ({}, [step(2000, End=1500), step(3000, Start=1500)], 3000, "spare", 1),
        ({}, [step(2000, End=1501), step(3000, Start=1500)], 5000, "spare", 2),
        (TWO_NODES, [step(2000), step(3000, NodeList="n2")], 3000, "spare", 1),
        (
            TWO_NODES,
            [step(2000), step(3000, NodeList="n2"), step(900, **TWO_NODES, NTasks=2)],
            3900,
            "spare",
            2,
        ),
        # Two tasks on each node would fit 2 shards, but three may have been on one.
        (TWO_NODES, [step(3000, 12000, **TWO_NODES, NTasks=4)], 6000, "spare", 3),
        (TWO_NODES, [step(2000, 32000, **TWO_NODES, NTasks=16)], 16000, "close", "fills"),
        (TWO_NODES, [step(1300, 20800, **TWO_NODES, NTasks=16)], 10400, "fits", "uneven_tasks"),
        ({}, [step(1000, AllocTRES="gres/shard=1")], 1000, "fits", "step_shards"),
        ({}, [step(6000, AllocTRES="gres/shard=1")], 6000, "over", "step_shards"),
        ({}, [step(1000, End=1060)], 1000, "fits", "few_samples"),
        ({}, [step(1000, End=1500), step(None, Start=1500)], 1000, "fits", "partly_read"),
        ({}, [step(1000), step(None, End=1001)], 1000, "spare", 1),
        ({}, [step(1000), step(None, End=1001, State="FAILED")], 1000, "fits", "ended_early"),
        ({"State": "CANCELLED by 1000"}, [step(1000, State="CANCELLED")], 1000, "fits", "ended_early"),
        ({"State": "RUNNING", "End": "Unknown"}, [step(1000)], 1000, "fits", "running"),
        ({"State": "RUNNING", "End": "Unknown"}, [step(None, End="Unknown")], None, "unknown", "running"),
        ({"AllocTRES": "gres/shard=16"}, [step(1000)], 500, "fits", "several_gpus"),
        ({"AllocTRES": "gres/shard:a100=4,gres/shard=4"}, [step(1000)], 1000, "spare", 1),
        ({"State": "TIMEOUT"}, [step(1000)], 1000, "fits", "ended_early"),
        (WHOLE, [step(2000, utilization=30)], 2000, "spare", 1),
        (WHOLE, [step(2000, utilization=95)], 2000, "fits", "busy"),
        ({}, [step(2000, utilization=95)], 2000, "spare", 1),
        (WHOLE, [step(0), step(None, JobIDRaw="7.extern")], 0, "idle", "idle"),
        (WHOLE, [step(0), step(0, End=1005)], None, "unknown", "no_reading"),
        (WHOLE, [step(None)], None, "unknown", "no_reading"),
        ({}, [step((1 << 44) - 1)], None, "unknown", "no_reading"),
    ],
)
def test_steps_give_the_fullest_gpus_peak_and_advice_only_where_it_is_safe(
    job, its_steps, peak, verdict, advice
):
    (row,) = sacct.parse([line(**{"AllocTRES": "gres/shard=4", **job}), *its_steps], "\0")
    run = run_of(row)
    assert (run.peak and run.peak // MIB, run.verdict, run.would_do or run.doubt) == (peak, verdict, advice)


class NoCards(Cards):
    """As on a login node that knows no node."""

    def __init__(self):
        self.settings, self._supposed_shards, self._by_type, self._by_node = Settings(), 4, {}, {}


def noted_run(*accounts, **fields):
    note = NOTE + "; ".join(one.changed(job=7, start=1000).encode() for one in accounts)
    (job,) = accounting._linked(sacct.parse([line(SystemComment=note, **fields)], "\0"))
    return noted.run_of(job, NoCards()) if job.had_gpus else None


CARD = {"gpus": 1, "type": "a100", "shards": 4, "total": 8, "memory": 40960 * MIB, "procs": 1}
USED = Account(**CARD, node="n1", used="yes", peak=3000 * MIB, shared_peak=3000 * MIB)


@pytest.mark.parametrize(
    ("accounts", "expected"),
    [
        ([USED, USED.changed(node="n2", peak=7000 * MIB)], 2),
        ([USED], "partly_read"),
        ([USED, USED], "partly_read"),
        ([USED, USED.changed(node="n2", memory=16384 * MIB)], "unknown_gpu"),
        ([USED, Account(node="n2", shards=4)], 1),
        ([Account(node="n1", shards=4)], "no_reading"),
        ([Account(node=node, shards=4) for node in ("n1", "n2")], "idle"),
    ],
)
def test_advice_and_idleness_need_the_account_of_every_node(accounts, expected):
    run = noted_run(*accounts, **TWO_NODES)
    assert (run.would_do or run.doubt) == expected


def test_a_requeued_run_whose_start_slurm_lost_keeps_its_line_from_a_later_row():
    note = NOTE + "; ".join(USED.changed(job=7, start=start).encode() for start in (900, 1000))
    lost = line(State="REQUEUED", Submit=899, Start="None", End=900)
    first, last = accounting._linked(sacct.parse([lost, line(Submit=901, SystemComment=note)], "\0"))
    assert [[one.start for one in row.accounts] for row in (first, last)] == [[900], [1000]]
    assert first.had_gpus and last.earlier == (first,)


def source_of(writes_notes=True, kind=A100):
    """Without a cluster."""
    found = object.__new__(source.Source)
    found._cards, found._interval, found._timeout, found._writes_notes = NoCards(), 30, 30, writes_notes
    found._cards.of = lambda job: kind
    return found


@pytest.mark.parametrize(
    ("writes_notes", "mib", "expected"),
    [
        (True, 500, ("fits", "no_note")),
        (True, 0, ("unknown", "no_note")),
        (True, 30000, ("over", "fills")),
        (False, 500, ("spare", 1)),
    ],
)
def test_a_shard_job_whose_note_never_came_is_not_advised_by_slurms_samples(writes_notes, mib, expected):
    (job,) = sacct.parse([line(AllocTRES="gres/shard=4"), step(mib)], "\0")
    run = source_of(writes_notes)._run(job, None)
    assert (run.verdict, run.would_do or run.doubt) == expected


@pytest.mark.parametrize(
    ("kind", "verdict"), [(A100, "idle"), (A100._replace(type="1g.5gb"), "unknown"), (None, "unknown")]
)
def test_samples_of_zero_show_no_idleness_on_what_may_be_mig(kind, verdict):
    """The kind is unknown where a node's instances differ, and AccountingStorageTRES names no types."""
    (job,) = sacct.parse([line(**WHOLE), step(0)], "\0")
    assert source_of(kind=kind)._run(job, None).verdict == verdict


@pytest.mark.parametrize(
    ("other", "refused"),
    [
        ([USED], None),
        ([USED.changed(node="n2")], False),
        ([USED.changed(node="n2", doubts={"uncounted"})], None),
        ([USED.changed(node="n2", policy="enforced", sampled=True)], None),
        ([USED.changed(refused=True)], True),
    ],
)
def test_a_job_was_not_refused_only_if_every_node_counted_every_program(other, refused):
    assert noted_run(USED, *other, **TWO_NODES).refused is refused


@pytest.mark.parametrize(
    ("fields", "nodes", "asked", "uid", "waits"),
    [
        ({}, [], "gres/shard:1", 1000, True),
        ({}, ["n1"], "gres/shard:1", 1000, False),
        ({}, [], "gres/gpu:1", 1000, False),
        ({"End": "Unknown"}, [], "gres/gpu:1", 1000, True),
        ({"Start": "None", "State": "CANCELLED"}, [], "gres/shard:1", 1000, False),
        (TWO_NODES, ["n1"], "gres/shard:4", 1000, True),
        (None, [], "gres/shard:1", 1000, True),
        (None, [], "gres/shard:1", 1001, False),
    ],
    ids=["due", "noted", "no_shards", "no_end", "never_ran", "second_node", "no_row", "hidden"],
)
def test_a_job_that_has_just_ended_is_waited_for_only_if_more_can_come(
    monkeypatch, fields, nodes, asked, uid, waits
):
    note = NOTE + "; ".join(USED.changed(job=7, start=1000, node=node).encode() for node in nodes)
    text = "" if fields is None else line(**{"End": int(time.time()), "SystemComment": note, **fields})
    text += step(None, NNodes=fields.get("NNodes", 1)) if fields else ""
    monkeypatch.setattr(listing, "_named", lambda *_: [listing.Listed(7, "7", "FAILED", uid, "n1", asked)])
    monkeypatch.setattr(source.os, "geteuid", lambda: 1000)
    assert source_of()._is_behind("7", list(accounting._linked(sacct.parse([text], "\0")))) == waits


def test_no_line_is_waited_for_from_a_node_that_ran_no_step():
    steps_run = [step(None, JobIDRaw="7.batch"), step(None, JobIDRaw="7.extern", **TWO_NODES)]
    (job,) = sacct.parse([line(**TWO_NODES), *steps_run], "\0")
    assert noted.lacks_a_line(job) and not noted.lacks_a_line(job._replace(accounts=[USED]))


NUMBERS = st.sampled_from([0, 1, 2, 4, 8, 9, 3000, 40960, 10**10 - 1])
FIGURES = dict.fromkeys(("gpus", "shards", "total", "procs"), NUMBERS)
FIGURES.update({key: NUMBERS.map(MIB.__mul__) for key in ("memory", "peak", "shared_peak", "need")})


@settings(max_examples=500, deadline=None)
@given(
    st.fixed_dictionaries({}, optional={**FIGURES, "refused": st.booleans()}),
    st.sampled_from(["", "gres/shard=4", "gres/gpu=1"]),
)
def test_whatever_a_note_says_the_report_is_made_and_advice_holds_the_peak(figures, tres):
    if run := noted_run(USED.changed(**figures), AllocTRES=tres):
        report = Report("user", 1000, 5000)
        rows.of_run(report.add(run))
        assert "<h2" in page.render(report, report.notes("sacct"))
        assert bool(run.would_do) != bool(run.doubt)
        assert not run.would_do or run.kind.cap(run.would_do, 1, Settings()) >= run.peak


@pytest.mark.parametrize(
    ("job", "mib", "request_shown"),
    [
        ({"State": "FAILED"}, 9000, "for its peak, <code>--gres=shard:a100:3</code>"),
        ({}, 39000, "for its peak, <code>--gres=gpu:a100:1</code>"),
        ({}, 9000, "<code>--gres=shard:a100:3</code>"),
    ],
)
def test_the_page_has_a_request_for_each_job_that_is_over_and_no_empty_plot(job, mib, request_shown):
    report = Report("user", 1000, 5000)
    report.add(
        run_of(*sacct.parse([line(AllocTRES="gres/shard=1", ElapsedRaw=1000, **job), step(mib)], "\0"))
    )
    shown = page.render(report, [])
    assert f'"WOULD DO">{request_shown}' in shown and shown.count("<svg") == 2


@given(st.text(max_size=80), st.integers(1, 40))
def test_any_name_survives_wherever_the_output_is_cut(name, size):
    text = REAL.replace("|", "|0123abcd|").replace("wrap", name) * 2
    jobs = list(sacct.parse((text[n : n + size] for n in range(0, len(text), size)), "|0123abcd|"))
    assert [(job.id, job.name, job.steps[0].largest) for job in jobs] == [("6+0", name, 700 * MIB)] * 2


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (REAL[:-30], "ends inside a row"),
        (REAL.replace("|6|", "|six|"), "cannot read the job id 'six'"),
        ("x" * (sacct.LONGEST_FIELD + 1), "a field of more than"),
    ],
    ids=["cut", "id", "long"],
)
def test_damaged_output_is_an_error(text, cause):
    with pytest.raises(SlurmError, match=cause):
        list(sacct.parse([text], "|"))


def test_a_sacct_that_hangs_is_ended(tmp_path, monkeypatch):
    (tmp_path / "sacct").write_text("#!/bin/sh\nexec /bin/sleep 600\n")
    (tmp_path / "sacct").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SlurmError, match=r"did not answer within 0\.1 s"):
        list(sacct.jobs(0.1))


def test_a_query_that_is_too_wide_names_the_setting(tmp_path, monkeypatch):
    (tmp_path / "sacct").write_text(
        "#!/bin/sh\necho sacct: error: Too wide of a date range in query >&2; exit 1"
    )
    (tmp_path / "sacct").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SlurmError, match="MaxQueryTimeRange allows less"):
        list(sacct.jobs(30))


def test_a_job_with_too_many_steps_has_no_reading_and_is_told_why(monkeypatch):
    for module in (sacct, steps, usage.run):
        monkeypatch.setattr(module, "MOST_STEPS", 3)
    (job,) = sacct.parse([line(AllocTRES="gres/shard=4"), *[step(1000)] * 9], "\0")
    assert (len(job.steps), run_of(job).doubt) == (4, "too_many_steps")


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@SUM(1)", " =1", "\t=1", "\r=1", 'a";=1', "a\n=1"])
def test_no_cell_of_the_csv_starts_a_formula(name):
    file = io.StringIO()
    rows.write_csv(file, ["name", "count"], [{"name": name, "count": 1}])
    ((cell, count),) = list(csv.reader(io.StringIO(file.getvalue())))[1:]
    assert cell.lstrip()[0] not in "=+-@" and cell.endswith(name[-1]) and cell.isprintable() and count == "1"


@pytest.mark.parametrize("days", [0.001, 1, 30, 3660])
def test_an_empty_report_has_a_page_without_empty_plots(days):
    assert page.render(Report("user", 10**9, 10**9 + int(days * 86400)), []).count("<svg") == 0


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"<html>Sign in", "not Prometheus's: '<html>Sign in'"),
        (b"[" * 100000, "not Prometheus's"),
        (b'{"status": "success", "data": {"result": [1]}}', "not Prometheus's"),
        (b'{"status": "error", "error": "too many samples"}', "refused a query: 'too many samples'"),
    ],
    ids=["page", "deep", "shape", "refusal"],
)
def test_a_bad_answer_names_its_cause(body, cause):
    with pytest.raises(prometheus.PrometheusError, match=cause):
        prometheus.parse(body)


@pytest.mark.parametrize(
    ("status", "form", "cause"),
    [(302, "text/html", "HTTP error 302"), (422, "application/json", "refused a query: 'too many samples'")],
)
def test_a_redirect_is_not_followed_and_a_refusal_gives_its_cause(status, form, cause):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.send_header("Location", "/elsewhere")
            self.send_header("Content-Type", form)
            self.end_headers()
            self.wfile.write(b'{"status": "error", "error": "too many samples"}')

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        with pytest.raises(prometheus.PrometheusError, match=cause):
            prometheus.Prometheus(f"http://127.0.0.1:{server.server_port}", 30).query("up", 0)


@pytest.mark.parametrize(
    "flag",
    [
        *("--since=30", "--since=0d", "--since=2026-02-30", "--since=2999-01-01", "--since=99999d"),
        *("--prometheus=file:///x", "--prometheus=localhost:9090", "--prometheus=http://a:b@localhost"),
        *("--prometheus=http://localhost:x", "--prometheus=http://localhost/?x", "--shards=1"),
    ],
)
def test_a_bad_argument_says_what_was_expected(flag, capsys):
    with pytest.raises(SystemExit):
        parser().parse_args(["usage", flag])
    assert f"argument {flag.partition('=')[0]}: expected" in capsys.readouterr().err


def test_the_manual_has_every_key_and_every_cause_of_no_advice():
    manual = (CHECKOUT / "docs/compatibility.md").read_text()
    names = (*rows.RUN, *array_summary([]), *DOUBTS, *(question.key for question in QUESTIONS))
    assert [name for name in names if f"`{name}`" not in manual] == []


def test_the_progress_line_is_gone_before_an_error_is_printed(mocker, capsys):
    mocker.patch("sys.stderr.isatty", return_value=True)
    mocker.patch.object(sacct, "jobs", side_effect=SlurmError("sacct did not answer"))
    with pytest.raises(SlurmError) as failure:  # which keeps the frames, as the command does while it prints
        list(accounting.ended(0, 3600, 1))
    assert capsys.readouterr().err.endswith("of the period\x1b[K\r\x1b[K"), failure
