"""The command of `watch --on-event`, however it misbehaves."""

import json
from pathlib import Path

from shardguard.monitor import events
from shardguard.monitor.events import EventCommand
from tests.helpers.clusters import wait_for


def is_running(pid_file):
    try:
        return Path(f"/proc/{int(pid_file.read_text())}/stat").read_text().split()[2] != "Z"
    except (OSError, ValueError):  # the shell was killed before it had written the file
        return False


def test_events_arrive_whole_and_in_order_however_large_they_are(tmp_path):
    sent, lines = [{"job": job, "name": "$(id)\n" * 100_000} for job in range(5)], []
    command = EventCommand(f"tee -a {tmp_path}/got", 30, lines.append)
    for event in sent:
        command.send(event)
    command.finish()
    assert (list(map(json.loads, (tmp_path / "got").read_text().splitlines())), lines) == (sent, [])


def test_a_command_that_hangs_is_killed_with_its_children_and_the_next_event_is_sent(tmp_path):
    lines = []
    command = EventCommand(f"sleep 600 & echo $! > {tmp_path}/pid; wait", 0.5, lines.append)
    command.send({"job": 1})
    command.send({"job": 2})
    command.finish()
    cause = "error: the --on-event command did not end within 0.5 s, and was killed"
    assert lines == [f"event=failed job={job} {cause}" for job in (1, 2)]
    wait_for(lambda: not is_running(tmp_path / "pid"))


def test_a_backlog_is_bounded_and_what_is_lost_is_logged(tmp_path, monkeypatch):
    monkeypatch.setattr(events, "MOST_WAITING", 1)
    lines, pid_file = [], tmp_path / "pid"
    command = EventCommand(f"echo $$ > {pid_file}; exec sleep 600", 600, lines.append)
    command.send({"job": 1})
    wait_for(lambda: pid_file.exists() and pid_file.read_text())
    command.send({"job": 2})
    command.send({"job": 3})
    command.close()
    assert [line.split()[1] for line in lines] == ["job=3", "job=1", "job=2"]
    assert "dropped" in lines[0] and "the service is stopping" in lines[2] and not is_running(pid_file)


def test_a_command_that_is_about_to_end_when_the_service_stops_delivers_its_event(tmp_path, monkeypatch):
    monkeypatch.setattr(events, "GRACE", 60)
    lines = []
    command = EventCommand(f"cd {tmp_path}; touch started; sleep 0.5; cat > got", 600, lines.append)
    command.send({"job": 1})
    wait_for((tmp_path / "started").exists)
    command.close()
    assert (json.loads((tmp_path / "got").read_text()), lines) == ({"job": 1}, [])
