"""A real Prometheus and promtool, from Debian's `prometheus`."""

import json
import subprocess
from pathlib import Path

import pytest

from shardguard.sandbox.cluster import free_ports
from tests.commands.running import HOSTILE, HOSTILE_SHOWN, MIB
from tests.helpers.clusters import wait_for
from tests.site.monitor.actors import Holder, fetch

RULES = Path(__file__).parents[3] / "packaging/shardguard.rules.yml"


def promtool(*arguments, **options):
    result = subprocess.run(["promtool", *arguments], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_prometheus_scrapes_an_overrun_and_the_rule_sees_it(cluster, watch, tmp_path):
    job = Holder(cluster, 6000, "--gres=shard:1", "-J", HOSTILE)
    service, (port,) = watch(cluster), free_ports(1)
    promtool("check", "metrics", input=service.scrape())
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(RULES)],
        "scrape_configs": [
            {"job_name": "gpus", "static_configs": [{"targets": [f"127.0.0.1:{service.port}"]}]}
        ],
    }
    (tmp_path / "prometheus.yml").write_text(json.dumps(config))
    flags = [f"--config.file={tmp_path}/prometheus.yml", f"--storage.tsdb.path={tmp_path}/data"]

    def query(expression):
        try:
            return json.loads(fetch(port, f"/api/v1/query?query={expression}"))["data"]["result"]
        except OSError:
            return []  # it is still starting

    with subprocess.Popen(["prometheus", *flags, f"--web.listen-address=127.0.0.1:{port}"]) as server:
        try:
            (alert,) = wait_for(lambda: query("ALERTS"), timeout=90)
            (used,), (info,) = query("shardguard_job_used_bytes"), query("shardguard_job_info")
        finally:
            server.kill()
    assert (alert["metric"]["alertname"], alert["metric"]["job_id"]) == ("ShardJobOverBudget", str(job.id))
    assert (used["value"][1], info["metric"]["name"]) == (str(6000 * MIB), HOSTILE_SHOWN)


def test_promtool_accepts_the_rules_and_each_fires_only_when_it_should(tmp_path):
    assert "SUCCESS: 5 rules found" in promtool("check", "rules", RULES)
    series = {
        'shardguard_job_over_budget{instance="a",job_id="1",policy="enforced"}': "1x20",
        'shardguard_job_over_budget{instance="a",job_id="2",policy="opted_out"}': "1x20",
        'shardguard_job_over_budget{instance="a",job_id="3",policy="enforced"}': "0x17 1x3",
        'shardguard_job_over_budget{instance="stalled",job_id="4",policy="enforced"}': "1x20",
        'shardguard_last_poll_timestamp_seconds{instance="a"}': "0+60x20",
        'shardguard_last_poll_timestamp_seconds{instance="stalled"}': "0x20",
        'shardguard_last_poll_timestamp_seconds{instance="dead"}': "0+60x3 stale",
        'shardguard_source_up{instance="a",source="nvml"}': "0x20",
        'shardguard_source_up{instance="a",source="controller"}': "1x20",
        'shardguard_launches_total{instance="a",outcome="capped"}': "0+5x20",
        'shardguard_launches_total{instance="a",outcome="uncapped_after_fault"}': "0x17 1x3",
        'shardguard_launches_total{instance="mended",outcome="uncapped_after_fault"}': "0 3x20",
        'shardguard_launches_total{instance="rebooted",outcome="failed_after_fault"}': "3x15 0x5",
    }
    firing = [
        '{alertname="ShardLaunchFaults",instance="a"}',
        '{alertname="ShardJobOverBudget",instance="a",job_id="1"}',
        '{alertname="ShardguardSourceDown",instance="a"}',
        '{alertname="ShardguardWatchStalled",instance="stalled"}',
        '{alertname="ShardguardWatchStalled",instance="dead"}',
    ]
    check_alerts(tmp_path, series, firing)


@pytest.mark.parametrize(
    ("first", "second", "fires"),
    [
        ("0x10 2x9", "0x15 1x4", True),
        ("0x10 2x9", "0x20", False),
        ("7x20", "9x20", False),
        ("7x10 0x9", "9x10 1x9", False),
    ],
    ids=["three on two nodes", "two", "long ago", "one after a reboot"],
)
def test_three_jobs_at_their_caps_raise_the_alert(tmp_path, first, second, fires):
    series = {
        'shardguard_job_ends_total{instance="a",outcome="at_cap"}': first,
        'shardguard_job_ends_total{instance="b",outcome="at_cap"}': second,
        'shardguard_job_ends_total{instance="a",outcome="within_budget"}': "0+5x20",
    }
    check_alerts(tmp_path, series, ['{alertname="ShardJobsHitTheirCaps"}'] * fires)


def test_the_panel_of_ended_jobs_adds_up_the_chosen_nodes_across_a_reboot(tmp_path):
    panels = json.loads(RULES.with_name("shardguard.dashboard.json").read_text())["panels"]
    ((target,),) = (panel["targets"] for panel in panels if panel["title"] == "How jobs ended")
    series = {
        'shardguard_job_ends_total{instance="a",outcome="at_cap"}': "0x10 2x9",
        'shardguard_job_ends_total{instance="b",outcome="at_cap"}': "0 4x9 0x4 1x4",
        'shardguard_job_ends_total{instance="c",outcome="at_cap"}': "0+1x20",
        'shardguard_job_ends_total{instance="a",outcome="idle"}': "0x20",
    }
    query = f"round({target['expr'].replace('$instance', 'a|b')})"
    check_query(tmp_path, series, query, {'{outcome="at_cap"}': 7, '{outcome="idle"}': 0})


def check_alerts(tmp_path, series, firing):
    query = 'count by (alertname, instance, job_id) (ALERTS{alertstate="firing"})'
    check_query(tmp_path, series, query, dict.fromkeys(firing, 1))


def check_query(tmp_path, series, query, values):
    samples = [{"labels": labels, "value": value} for labels, value in values.items()]
    expectation = {"expr": query, "eval_time": "20m", "exp_samples": samples}
    inputs = [{"series": name, "values": values} for name, values in series.items()]
    case = {"interval": "1m", "input_series": inputs, "promql_expr_test": [expectation]}
    (tmp_path / "test.yml").write_text(json.dumps({"rule_files": [str(RULES)], "tests": [case]}))
    assert "SUCCESS" in promtool("test", "rules", tmp_path / "test.yml")
