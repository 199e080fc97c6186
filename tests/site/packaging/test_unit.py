"""The monitor's unit is hardened, and leaves `watch` what it needs. No systemd runs it here."""

import re
import subprocess

import pytest

from tests.commands.conftest import cluster, gpus, shared_cluster  # noqa: F401
from tests.helpers.clusters import wait_for
from tests.site.monitor.actors import Holder, Watch


@pytest.fixture
def unit(installation):
    return installation.prefix / "lib/systemd/system/shardguard-watch.service"


def setting(unit, key):
    return re.search(rf"^{key}=(.*)", unit.read_text(), re.MULTILINE)[1].split()


def system_calls(group):
    listed = subprocess.check_output(["systemd-analyze", "syscall-filter", group], text=True)
    names = re.findall(r"^ +([@\w-]+)$", listed, re.MULTILINE)
    return {call for name in names for call in (system_calls(name) if name[0] == "@" else [name])}


def test_its_exposure_is_at_most_4(unit):
    rating = subprocess.check_output(["systemd-analyze", "security", "--offline=true", unit], text=True)
    assert float(re.search(r"Overall exposure level for \S+ ([\d.]+)", rating)[1]) <= 4


@pytest.mark.root
def test_watch_cancels_with_the_units_capabilities_system_calls_and_sockets(unit, cluster):  # noqa: F811
    folder, trace = cluster.work / "node_exporter", cluster.work / "trace"
    cluster.run("mkdir", "-m", "700", folder)  # another user's, as the textfile collector's often is
    kept = "".join(f",+{name[4:].lower()}" for name in setting(unit, "CapabilityBoundingSet"))
    inside = ["strace", "-D", "-f", "-o", trace, "setpriv", "--no-new-privs", f"--bounding-set=-all{kept}"]
    flags = ["--cancel-after=0.1", "--admin-comment", f"--on-event=cat >> {folder}/events"]
    service = Watch(cluster, *flags, f"--textfile={folder}/shardguard.prom", inside=inside)
    Holder(cluster, 6000, "--gres=shard:1")
    wait_for(lambda: (folder / "events").exists() and '"cancelled"' in (folder / "events").read_text())
    assert service.stop() == 0 and not re.search("event=(down|failed)", service.log), service.log

    traced = trace.read_text(errors="replace").partition('/bin/shardguard", [')[2]
    (allowed,) = setting(unit, "SystemCallFilter")
    made = set(re.findall(r"^\d+ +(\w+)\(", traced, re.MULTILINE))
    assert "connect" in made and made - system_calls(allowed) == set()
    assert set(re.findall(r"socket\((AF_\w+)", traced)) <= set(setting(unit, "RestrictAddressFamilies"))
