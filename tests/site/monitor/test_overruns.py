"""The grace period, poll by poll, on a clock that the test sets."""

import collections
from types import SimpleNamespace

import pytest
from prometheus_client import generate_latest

from shardguard.commands import output, status
from shardguard.errors import SlurmError
from shardguard.gpus.card import Card, Reading
from shardguard.gpus.helper import NoAnswer
from shardguard.inventory.device import NVIDIA, Device
from shardguard.monitor import metrics, service
from shardguard.monitor.overruns import Overruns
from shardguard.monitor.poll import Snapshot
from shardguard.monitor.usage import account
from shardguard.settings import Settings
from shardguard.slurm.job import Job
from tests.commands.running import HOSTILE, HOSTILE_SHOWN
from tests.site.monitor.actors import parse_metrics

GIB = 1 << 30
GRACE = 25  # with a poll every 10 seconds


class Requests:
    """Takes the controller's place, to inject its silence."""

    def __init__(self):
        self.made, self.frozen, self.messages = [], False, []

    def ask(self, request):
        request(self)

    def _take(self, kind):
        self.made.append(kind)
        if self.frozen:
            raise NoAnswer("the controller did not answer")

    def notify(self, job, message):
        self._take("tell")
        self.messages.append(message)

    def cancel(self, job):
        self._take("cancel")


def snapshot(poll, detail="shard:1(1/4)", jobs=(7,), text="plain"):
    """`poll` is: O over, u under, ? unknown use, x opted out, r report mode, c over with no controller,
    s over and suspended, q over after a requeue, p over with another process."""
    pids = {job + 1000 * (poll == "p"): job for job in jobs}
    state = {"suspended": poll == "s", "restarts": int(poll == "q")}
    used = {"u": GIB, "?": None}.get(poll, 5 * GIB)
    reading = Reading([Card(NVIDIA, "GPU-a", 0, 16 * GIB, processes=dict.fromkeys(pids, used))])
    gpus = account(
        [Device(4, text, uuid="GPU-a")],
        reading,
        {job: Job(job, 1000, text, text, "", text, text, detail, **state) for job in jobs},
        pids,
        lambda _: {"batch": "off", "0": "on"} if poll == "x" else {},
        Settings(["mode=report"] * (poll == "r")),
    )
    polled = Snapshot("n1", 0, gpus, certain=poll != "c")
    polled.problems = {"controller": "silent"} if poll == "c" else {}
    return polled


@pytest.mark.parametrize(
    ("polls", "cancelled_at"),
    [
        ("OOOOOO", 3),
        ("OOO", None),
        ("OOOuOOOuOOO", None),
        ("OOO?OOOO", 7),
        ("OOOxOOOO", 7),
        ("rrrrrOOOO", 8),
        ("OOOcccO", 6),
        ("ccccOOOO", 7),
        ("????????", None),
        ("ssssssss", None),
        ("OOsssOOOO", 8),
        ("OOOsOOOO", 7),
        ("OOOqqqq", 6),
        ("OOpp", 3),
        ("Oupppp", None),
        ("Ouppppp", 6),
    ],
)
def test_a_job_is_cancelled_once_after_an_unbroken_grace_period_from_its_warning(polls, cancelled_at):
    requests = Requests()
    overruns, cancels = Overruns(requests, GRACE, print), []
    for number, poll in enumerate(polls):
        overruns.update(snapshot(poll), 10.0 * number)
        cancels += [number] * (requests.made.count("cancel") - len(cancels))
    assert cancels == ([] if cancelled_at is None else [cancelled_at])


def test_a_job_that_hovers_at_its_budget_is_logged_each_time_and_told_once_in_ten_minutes():
    requests, lines = Requests(), []
    overruns = Overruns(requests, None, lines.append)
    for number, poll in enumerate("Ou" * 35):
        overruns.update(snapshot(poll), 10.0 * number)
    events = collections.Counter(line.split()[0] for line in lines)
    assert (requests.made, overruns.seen) == (["tell", "tell"], 35)
    assert events == {"event=overrun": 35, "event=ended": 35, "event=process": 2}


def test_a_warning_that_a_dead_controller_did_not_take_starts_no_grace_period(mocker):
    requests = Requests()
    overruns, cached = Overruns(requests, GRACE, print), snapshot("O")
    cached.certain = False
    down = mocker.patch.object(
        requests, "notify", side_effect=SlurmError("Unable to contact slurm controller")
    )
    overruns.update(cached, 0)
    mocker.stop(down)
    overruns.update(snapshot("O"), 100)
    assert requests.made == ["tell"]
    overruns.update(snapshot("O"), 100 + GRACE)
    assert requests.made[-1] == "cancel"


def test_a_frozen_controller_costs_one_timeout_a_poll_and_the_owners_are_told_later():
    requests = Requests()
    requests.frozen = True
    overruns = Overruns(requests, GRACE, print)
    for now in (0, 100):
        overruns.update(snapshot("O", jobs=(7, 8, 9)), now)
    requests.frozen = False
    overruns.update(snapshot("O", jobs=(7, 8, 9)), 200)
    assert requests.made == ["tell"] * (2 + 3)


@pytest.mark.parametrize("detail", ["shard:1(1/8)", "shard:1(0/4,1/4)", "shard:nonsense(x)"])
def test_where_the_controller_and_the_inventory_disagree_the_budget_is_unknown(detail):
    (use,) = snapshot("O", detail).gpus[0].jobs.values()
    assert (use.used, use.budget, use.over) == (5 * GIB, None, None)


def test_user_names_and_gpu_types_stay_plain_text_in_tables_logs_and_metrics(capsys):
    hostile, lines = snapshot("O", text=HOSTILE), []
    Overruns(Requests(), None, lines.append).update(hostile, 0)
    assert lines[0].isprintable() and len(lines[0].split()) == 8

    latest = SimpleNamespace(collect=lambda: metrics.families(hostile, 0, 0))
    samples = parse_metrics(generate_latest(latest).decode())
    assert samples["job_used_bytes", "0", "7", HOSTILE_SHOWN] == 5 * GIB
    assert samples["gpu_info", "0", "n1", HOSTILE_SHOWN, "GPU-a"] == 1

    screen = output.Screen()
    screen.show(status.node_view(hostile, screen))
    shown = capsys.readouterr().out.split("\n")
    assert len(shown) == 4 and shown[1].startswith(f"0 {HOSTILE_SHOWN} ") and HOSTILE_SHOWN in shown[2]


def test_jobs_that_hold_the_same_shards_each_have_their_own_policy():
    jobs = {id: Job(id, id, user, "", "", "gpu", "", "shard:1(1/4)") for id, user in enumerate("aba", 1)}
    (gpu,) = account([Device(4)], None, jobs, {}, lambda _: {}, Settings(["exempt_users=b"]))
    assert [use.policy for use in gpu.jobs.values()] == ["enforced", "exempt_user", "enforced"]


@pytest.mark.parametrize(
    ("options", "policy"),
    [({"batch": "on"}, "enforced"), ({"0": "on"}, "report_mode"), ({"batch": "on", "0": "off"}, "opted_out")],
)
def test_one_step_that_volunteers_does_not_make_its_script_liable_to_be_cancelled(options, policy):
    job = Job(1, 1, "ada", "", "", "gpu", "", "shard:1(1/4)", has_script=True)
    (gpu,) = account([Device(4)], None, {1: job}, {}, lambda _: options, Settings(["mode=report"]))
    assert gpu.jobs[1].policy == policy


def test_polls_come_early_for_a_young_job_within_the_cpu_limit_or_beside_an_overrun(mocker):
    def times(cost, poll):
        """Of the polls, where job 7 comes at 0 and job 8 at 20.25."""
        clock, made, poller = mocker.patch.object(service, "time"), [], mocker.Mock()
        mocker.patch.object(service, "_cpu_seconds", lambda: cost * len(made))
        poller.poll.return_value = snapshot(poll)
        monitor = service.Service(poller, Overruns(Requests(), None, print), print)
        for look in range(120):
            clock.monotonic.return_value = 100 + look / 4
            if monitor.is_due({7, 8} if look >= 81 else {7}):
                monitor.step()
                made.append(look / 4)
        return made

    cheap = times(0, "u")
    assert cheap[:4] == [0, 0.25, 0.5, 0.75] and 20.25 in cheap
    assert max(later - earlier for earlier, later in zip(cheap, cheap[1:])) == 4
    assert times(1, "u") == list(range(0, 30, 4))
    assert times(1, "O")[5:8] == [20, 20.25, 24.25]


@pytest.mark.parametrize(("polls", "warnings"), [("OuOuOuOu", 1), ("OOsO", 2), ("Oq", 2), ("OupuOupu", 2)])
def test_a_new_grace_period_needs_a_warning_that_named_its_processes(polls, warnings):
    requests = Requests()
    overruns = Overruns(requests, GRACE, print)
    for number, poll in enumerate(polls):
        overruns.update(snapshot(poll), 10.0 * number)
    assert requests.made == ["tell"] * warnings


def test_a_job_whose_warning_is_refused_is_never_cancelled_and_that_is_logged_once(mocker):
    requests, lines = Requests(), []
    mocker.patch.object(requests, "notify", side_effect=SlurmError("Requested operation is disabled"))
    overruns = Overruns(requests, GRACE, lines.append)
    for now in range(0, 200, 10):
        overruns.update(snapshot("O"), now)
    assert requests.made == []
    assert [line.split()[0] for line in lines] == ["event=overrun", "event=process", "event=failed"]


def test_a_job_is_not_cancelled_by_a_record_that_is_not_fresh():
    requests, cached = Requests(), snapshot("O")
    cached.certain = False
    overruns = Overruns(requests, GRACE, print)
    for now in (0, 100, 200):
        overruns.update(cached, now)
    assert requests.made == ["tell"] and overruns.any_due(200)


def on_two_cards(detail, first, second):
    """Job 7, whose processes hold so many MiB of each card."""
    cards = [
        Card(
            NVIDIA,
            f"GPU-{n}",
            n,
            16 * GIB,
            processes={100 * n + i + 1: mib and mib << 20 for i, mib in enumerate(held)},
        )
        for n, held in enumerate((first, second))
    ]
    job = Job(7, 1000, "ada", "", "", "gpu", "train", detail)
    devices = [Device(4, uuid=card.uuid) for card in cards]
    job_of = {pid: 7 for card in cards for pid in card.processes}
    gpus = account(devices, Reading(cards), {7: job}, job_of, lambda _: {}, Settings())
    return Snapshot("n1", 0, gpus, certain=True)


@pytest.mark.parametrize(
    ("detail", "first", "second", "is_cancelled"),
    [
        ("shard:1(1/4,0/4)", [], [1000], False),
        ("shard:1(1/4,0/4)", [], [4096 + 256], False),
        ("shard:1(1/4,0/4)", [], [4096 + 258], True),
        ("shard:1(1/4,0/4)", [3000], [3000], True),
        ("shard:1(1/4,0/4)", [None], [1000], False),
        ("shard:2(1/4,1/4)", [7000], [1000], False),
        ("shard:2(1/4,1/4)", [7000], [3000], True),
        ("shard:2(1/4,1/8)", [15000], [], False),
    ],
)
def test_a_job_is_cancelled_only_over_its_whole_budget_on_the_node(detail, first, second, is_cancelled):
    requests = Requests()
    overruns = Overruns(requests, GRACE, print)
    for now in (0, 100, 200):
        overruns.update(on_two_cards(detail, first, second), now)
    assert requests.made == ["tell", *["tell", "cancel"] * is_cancelled]
    assert ("will be cancelled" in requests.messages[0]) == is_cancelled


def test_a_warning_names_the_largest_processes_and_the_event_all_of_them():
    requests, events = Requests(), []
    many = on_two_cards("shard:1(1/4,0/4)", range(1000, 1010), [])
    Overruns(requests, GRACE, print, events.append).update(many, 0)
    lines = requests.messages[0].split("\n")
    assert lines[1].startswith("  process 10 ") and "holds 1009 MiB of GPU 0" in lines[1]
    assert (lines[9:], len(events[0]["processes"])) == (["  and 2 more"], 10)
