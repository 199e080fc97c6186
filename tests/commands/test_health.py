"""`shardguard check --health`, and what else shows that the plugin is not at work."""

import os
import signal

import pytest

from tests.commands.running import copy_of, report, shardguard
from tests.commands.test_check import build_for_another_release, found, write_plugstack
from tests.helpers.clusters import wait_for
from tests.site.monitor.actors import parse_metrics


def health(cluster):
    result = shardguard(cluster, "check", "--health", user="root")
    assert result.stderr == ""
    return result.returncode, result.stdout


@pytest.mark.parametrize("text", ["{line}\n", "{line} mode=report\n", "# {line}\n"])
def test_it_is_silent_where_the_plugin_does_as_the_site_has_asked(cluster, text):
    write_plugstack(cluster, text)
    assert health(cluster) == (0, "")


def test_it_needs_no_controller_driver_or_agent(cluster, gpus):
    gpus.set_nvml_faults("hang")
    os.kill(cluster.pid("slurmctld"), signal.SIGSTOP)
    try:
        with cluster.agent_stopped():
            assert report(cluster, "check", "--health", user="root")["ok"]
    finally:
        os.kill(cluster.pid("slurmctld"), signal.SIGCONT)


def without_libpython(at):
    at.policy.write_bytes(at.policy.read_bytes().replace(b"libpython3", b"libabsent3"))


@pytest.mark.parametrize(
    ("damage", "line", "says"),
    [
        (build_for_another_release, "optional {}", "it was built for Slurm 21.08, but"),
        (without_libpython, "optional {}", "cannot load the policy: libabsent3"),
        (lambda at: at.plugin.unlink(), "optional {}", "which is not a file here"),
        pytest.param(
            lambda at: at.library.chmod(0o700),
            "optional {}",
            "is closed to other users",
            marks=pytest.mark.root,
        ),
        (lambda at: None, "optional {} headrom=1G", "unknown setting 'headrom'"),
        (lambda at: None, "{}", "Slurm ignores"),
    ],
)
def test_it_fails_with_one_line_where_a_step_has_no_cap(cluster, public_path, damage, line, says):
    copy = copy_of(cluster.installation, public_path)
    damage(copy)
    write_plugstack(cluster, line.format(f"{copy.plugin} state_dir={cluster.state_dir}") + "\n")
    assert "SHARDGUARD_FRACTION" not in cluster.run("srun", "--gres=shard:1", "env").stdout
    status, printed = health(cluster)
    assert (status, printed.count("\n"), says in printed) == (1, 1, True), printed


def test_slurmd_can_run_it_as_its_health_check(start_cluster, installation, public_path):
    copy, script, log = copy_of(installation, public_path), public_path / "health", public_path / "log"
    script.write_text("#!/bin/sh\n")
    script.chmod(0o755)
    cluster = start_cluster(
        installation=copy, slurm_conf={"HealthCheckProgram": script, "HealthCheckInterval": 1}
    )
    log.touch()
    run = f"PATH=/nowhere SLURM_CONF={cluster.etc}/slurm.conf {copy.command} check --health"
    script.write_text(f'#!/bin/sh\nsaid=$({run} 2>&1); echo "$? $said" >>{log}\n')
    assert wait_for(log.read_text, timeout=60).startswith("0 \n")
    copy.plugin.unlink()
    build_for_another_release(copy)
    wait_for(lambda: "\n1 shardguard: it was built for Slurm 21.08" in log.read_text(), timeout=60)


def test_the_whole_check_warns_of_an_agent_that_does_not_answer(cluster):
    assert "this installation's policy waiting" in found(cluster, "ok", user="root")
    with cluster.agent_stopped():
        assert "steps start without the agent" in found(cluster, "warning", "--timeout=3", user="root")


def test_the_metrics_count_launches_by_outcome(cluster):
    def counts():
        metrics = parse_metrics(shardguard(cluster, "watch", "--once", user="root").stdout)
        return {key: count for key, count in metrics.items() if key[0].startswith("launch")}

    before = counts()
    cluster.run("srun", "--gres=shard:1", "-n3", "true")
    cluster.srun("--gres=shard:1", "--shardguard=off")
    cluster.srun("--gres=gpu:1")
    cluster.configure("headrom=1G")
    cluster.run("srun", "--gres=shard:1", "-n3", "true")
    cluster.configure("")
    added = {key: count - before[key] for key, count in counts().items() if count != before[key]}
    assert sum(added.pop(("launch_paths_total", path), 0) for path in ("warm", "embedded")) == 3
    assert added == {("launches_total", name): 1 for name in ("capped", "opted_out", "uncapped_after_fault")}
