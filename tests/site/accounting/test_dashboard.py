"""The Grafana dashboard's queries, in a real Prometheus that scraped the workload."""

import json
import math
import re
import time

import pytest

from tests.helpers.clusters import CHECKOUT

TEXT = (CHECKOUT / "packaging/shardguard.dashboard.json").read_text()
PANELS = {panel["title"]: panel for panel in json.loads(TEXT)["panels"]}
QUERIES = [(title, target) for title, panel in PANELS.items() for target in panel["targets"]]


def series(history, target, instance=".*"):
    """Over the last ten minutes, with the variables as Grafana fills them in."""
    query = target["expr"].replace("$instance", instance).replace("$__range", "10m")
    now = int(time.time())
    return history.prometheus.ask("query_range", query=query, start=now - 600, end=now, step=1)["result"]


def highest(found):
    return max(float(value) for one in found for _, value in one["values"])


@pytest.mark.parametrize(("title", "target"), QUERIES, ids=[f"{t} {q['refId']}" for t, q in QUERIES])
def test_a_query_has_data_and_the_labels_of_its_legend_and_follows_the_choice_of_nodes(
    history, title, target
):
    found = series(history, target)
    assert math.isfinite(highest(found))
    assert set(re.findall(r"{{(\w+)}}", target.get("legendFormat", ""))) <= set(found[0]["metric"])
    assert series(history, target, instance="none") == []


def test_the_figures_are_the_workloads(history):
    def of(title):
        return series(history, PANELS[title]["targets"][0])

    assert highest(of("GPU memory")) == (8 * 40 + 2 * 16) << 30
    assert highest(of("The jobs nearest their budgets")) == pytest.approx(9000 / 5120)
    over = {(one["metric"]["name"], one["metric"]["user"]) for one in of("Jobs that were over budget")}
    assert over == {("over", "daemon"), ("requeued", "nobody"), ("heterogeneous", "nobody")}


def test_the_choice_of_nodes_lists_them(history):
    query = json.loads(TEXT)["templating"]["list"][1]["query"]
    metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", query).groups()
    assert len(history.prometheus.ask(f"label/{label}/values", **{"match[]": metric})) == len(history.nodes)


def test_every_metric_is_on_the_dashboard(history):
    scraped = {
        name for name in history.prometheus.ask("label/__name__/values") if name.startswith("shardguard_")
    }
    assert set(re.findall(r"shardguard_\w+", TEXT)) == scraped
