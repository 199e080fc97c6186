"""`make install` or a deb over the last release, while a job starts one Python after another."""

import os
import shutil
import subprocess

import pytest

from tests.helpers.clusters import CHECKOUT, PYTHON, make_install, wait_for
from tests.site.compat import released
from tests.site.packaging.contents import files_under
from tests.unit.helpers import decide

# As from a slow shared filesystem, the hook takes a while to load, so several are loading it at any moment.
PROGRAM = """
import sys, time
sys.addaudithook(lambda event, _: event == "exec" and time.sleep(0.01))
from jaxlib import xla_client
print(xla_client.make_c_api_client("cuda", {"memory_fraction": 0.99})["memory_fraction"])
"""
SCRIPT = f"""
for lane in 1 2 3 4; do
    until [ -e upgraded ]; do {PYTHON} program.py >>fractions || echo failed >>fractions; done &
    sleep 0.1
done
wait
"""


def test_every_python_that_starts_during_an_upgrade_is_capped(start_cluster, installation, public_path):
    old = released.install(public_path)
    cluster = start_cluster("gpu_memory=16G layers=env,python quiet=yes", installation=old)
    shutil.copytree(CHECKOUT / "tests/site/compat/programs/jaxlib", cluster.work / "jaxlib")
    (cluster.work / "program.py").write_text(PROGRAM)
    fractions = cluster.work / "fractions"
    job = cluster.popen("srun", "--quiet", "--gres=shard:1", "sh", "-c", SCRIPT)
    wait_for(lambda: fractions.exists() and fractions.read_text())

    result = make_install(f"PREFIX={public_path}")
    assert result.returncode == 0, result.stderr
    so_far = len(fractions.read_text().split())
    wait_for(lambda: len(fractions.read_text().split()) > so_far + 8)
    (cluster.work / "upgraded").touch()

    assert job.communicate(timeout=60)[1] == ""
    assert set(fractions.read_text().split()) == {"0.21875"}
    assert files_under(public_path) == files_under(installation.prefix)


@pytest.mark.root
def test_every_python_that_starts_during_the_upgrade_of_a_deb_is_capped(checkout, tmp_path):
    root, source = tmp_path / "root", released.source()
    make = ["make", "-s", "deb", f"DIST={tmp_path}/old", f"BUILD={source}/build-deb"]
    subprocess.run(make, cwd=source, check=True, stdout=subprocess.DEVNULL)
    checkout.make("deb", f"DIST={tmp_path}/new")
    (root / "var/lib/dpkg").mkdir(parents=True)

    def install(release):
        (deb,) = (tmp_path / release).iterdir()
        forced = "--force-script-chrootless", "--force-depends"
        subprocess.run(["dpkg", f"--root={root}", "--log=/dev/null", *forced, "-i", deb], check=True)
        return deb

    install("old")
    shutil.copytree(CHECKOUT / "tests/site/compat/programs/jaxlib", tmp_path / "jaxlib")
    (tmp_path / "program.py").write_text(PROGRAM)
    fractions = tmp_path / "fractions"
    env = {**os.environ, **decide(settings="layers=env,python").env, "PYTHONDONTWRITEBYTECODE": "1"}
    env["PYTHONPATH"] = f"{root}/usr/lib/shardguard/python/shardguard/hook/site"
    with subprocess.Popen(["sh", "-c", SCRIPT], cwd=tmp_path, env=env, stderr=subprocess.PIPE) as job:
        try:
            wait_for(lambda: fractions.exists() and fractions.read_text())
            deb = install("new")
            so_far = len(fractions.read_text().split())
            wait_for(lambda: len(fractions.read_text().split()) > so_far + 8)
        finally:
            (tmp_path / "upgraded").touch()
        assert job.communicate(timeout=60)[1] == b""
    assert set(fractions.read_text().split()) == {"0.21875"}
    subprocess.run(["dpkg-deb", "-x", deb, tmp_path / "fresh"], check=True)
    assert files_under(root / "usr") == files_under(tmp_path / "fresh/usr")
