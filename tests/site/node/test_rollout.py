"""The changelog's upgrade from the last release, and then the rollout of docs/installing.md.

The tests run in order, and share one production-like node.
"""

import json
import re

import pytest

from tests.site.node.machine import Machine

USER = "trainer"
PLUGSTACK = "/etc/slurm-controller/plugstack.conf"
LOG = "/var/log/slurm/slurmd.log"
VIEW = 4096 - 900  # the MiB of the card that CUDA shows to a job of one shard


@pytest.fixture(scope="module")
def machine(public_module_path):
    with Machine(public_module_path).running() as running:
        yield running


@pytest.fixture
def node(machine):
    yield machine
    machine.sh(f"scancel -u {USER}")
    machine.wait_for('[ -z "$(squeue -h)" ]')
    assert machine.sh("sinfo -h -R; grep DRAIN /var/log/slurm/slurmctld.log || true") == ""
    assert machine.sh("systemctl is-active slurmd") == "active"


def reconfigure(node):
    before = node.sh("scontrol show node n1 | grep -o 'SlurmdStartTime=[^ ]*'")
    node.sh("scontrol reconfigure")
    node.wait_for(f"scontrol show node n1 | grep SlurmdStartTime= | grep -qv {before}")
    assert node.sh("cat /run/slurm/conf/plugstack.conf") == node.sh(f"cat {PLUGSTACK}")


def edit_line(node, old, new):
    node.sh(f"grep -q -- '{old}' {PLUGSTACK}; sed -i 's/{old}/{new}/' {PLUGSTACK}")
    reconfigure(node)


def await_agent(node):
    node.wait_for("test -S /run/shardguard/n1/agent && grep -q GPU- /run/shardguard/n1/inventory")


def assert_healthy(node):
    await_agent(node)
    assert "\n0 faults, 0 warnings" in node.sh("shardguard check")
    assert node.sh("shardguard check --health") == ""
    parents = dict(map(str.split, node.sh("ps -o pid=,ppid= $(pgrep -f 'agent[.]main')").splitlines()))
    assert sum(parent not in parents for parent in parents.values()) == 1  # the others are the agent's forks
    # On one host, clients would fall back to the controller's socket, and so hide the loss of this one.
    assert "slurmd" in node.sh("ss -Hxlp src /run/slurm/sack.socket")
    node.sh("python3 -c 'import socket; socket.socket(socket.AF_UNIX).connect(\"/run/slurm/sack.socket\")'")


def greedy(node, *flags):
    """A job of one shard that wants 6000 MiB. Gives the MiB that it saw, whether it got them, and stderr."""
    result = node.run(f"srun --gres=shard:1 {' '.join(flags)} take-gpu-memory 6000", USER)
    seen = re.search(r"(\d+) MiB", result.stdout)
    assert seen, result.stderr
    return int(seen[1]), result.returncode == 0, result.stderr


def start(node, script, flags="--gres=shard:1"):
    job = node.sh(f"sbatch --parsable -o %j.out {flags} --wrap 'touch $SLURM_JOB_ID.began; {script}'", USER)
    node.wait_for(f"test -e ~{USER}/{job}.began")
    return job


def output(node, job):
    node.wait_for(f"! squeue -h -j {job} | grep -q .")
    return node.sh(f"cat {job}.out", USER)


# Holds 2000 MiB. Whenever the file `go` appears, it starts a step that fits beside that, and a larger one.
ACROSS = (
    "until [ -e done ]; do sleep 1; done | take-gpu-memory --hold 2000 & "
    "until [ -e done ]; do sleep 1; [ -e go ] || continue; "
    'for mib in 1000 2500; do srun take-gpu-memory $mib; echo "$mib gave $?"; done; rm go; done; '
    "wait $!"
)


def assert_budget_lasts(node, *changes):
    """One job runs through all of `changes`, and tries its budget after each."""
    node.sh("rm -f done", USER)
    job = start(node, ACROSS)
    node.wait_for(f"grep -q MiB ~{USER}/{job}.out")
    for change in changes:
        change()
        node.sh("touch go", USER)
        node.wait_for(f"test ! -e ~{USER}/go")
    node.sh("touch done", USER)
    text = output(node, job)
    assert re.findall(r"\d+ gave \d+", text) == ["1000 gave 0", "2500 gave 1"] * len(changes), text
    assert "shardguard: job=" not in text
    node.wait_for(f"sacct -nXj {job} -o state | grep -q COMPLETED")


def processes(node, *units):
    """Changes whenever one of the units starts again."""
    return node.sh(f"systemctl show -p MainPID,NRestarts,ActiveState {' '.join(units)}")


def await_metrics(node, job):
    node.wait_for(f"curl -s 127.0.0.1:9874/metrics | grep -q 'job_id=.{job}.*[1-9]'")
    assert node.sh("curl -s 127.0.0.1:9874/metrics | grep -c '^shardguard_source_up.* 0' || true") == "0"


def assert_nothing_is_left(node):
    assert greedy(node) == (16384, True, "")
    assert node.sh("find /etc /usr /var/lib -iname '*shardguard*'") == ""
    assert node.sh("pgrep -af 'shard[g]uard' || true") == ""


def test_the_node_is_as_sites_run_it(node):
    assert node.sh("stat -fc %T /sys/fs/cgroup") == "cgroup2fs"
    assert node.sh("ls /sys/class/net") == "lo"
    assert node.sh("ls /etc/slurm/*.conf 2>/dev/null | grep -c slurm.conf || true") == "0"
    assert len(node.sh("srun --gres=shard:1 nvidia-smi -L", USER).splitlines()) == 1
    assert node.sh("touch /tmp/of-the-host; srun ls /tmp", USER) == ""
    assert greedy(node)[:2] == (16384, True)


def test_the_last_release_caps_jobs_with_the_line_of_its_setup(node):
    node.sh("cp -a /srv/released/usr/local /usr/")
    line = json.loads(node.sh("shardguard setup --json"))["line"]
    assert "layers=env,python,driver,view" in line and "shard_layouts=" not in line
    node.sh(f"echo {line} >>{PLUGSTACK}")
    reconfigure(node)
    node.sh("systemctl restart slurmd; systemctl enable -q --now shardguard-watch")
    await_agent(node)
    assert greedy(node)[:2] == (4096, False)


# What `make install` does once it has compiled.
INSTALL = """
PYTHONPATH=/srv/present/usr/local/lib/shardguard/python python3 -B <<END
from pathlib import Path
from shardguard.installation import Installation
from shardguard.installer import recipe, tree
installed, built = Installation(Path("/usr/local")), Installation(Path("/srv/present/usr/local"))
tree.replace(installed, built, recipe._own_paths(installed))
END
"""


def test_running_jobs_keep_their_budgets_through_the_changelogs_upgrade(node):
    """The steps for a site that has all four layers and wants the notes."""
    stepping = start(
        node, 'srun sh -c "until [ -e upgraded ]; do sleep 1; done | take-gpu-memory --hold 3000"'
    )
    await_metrics(node, stepping)

    def install():
        before = processes(node, "slurmd", "shardguard-watch")
        node.sh(INSTALL)
        assert processes(node, "slurmd", "shardguard-watch") == before

    def restart():
        await_metrics(node, stepping)  # from the released monitor
        node.sh("systemctl restart slurmd shardguard-watch")
        await_agent(node)

    def check_and_set_up():
        before = processes(node, "slurmd", "shardguard-watch")
        assert "\n0 faults" in node.sh("shardguard check")
        assert "\n0 faults, 0 warnings" in node.sh("shardguard check --job", USER)
        node.sh(f"shardguard setup --write --plugstack {PLUGSTACK}")
        assert "shard_layouts=a100:4+4" in node.sh(f"cat {PLUGSTACK}")
        assert processes(node, "slurmd", "shardguard-watch") == before
        edit_line(node, " layers=env,python,driver,view", "")

    assert_budget_lasts(node, install, restart, check_and_set_up)
    await_metrics(node, stepping)
    assert "3300 MiB" in node.sh(f"shardguard status {stepping}")
    node.sh("touch upgraded", USER)
    assert "error" not in output(node, stepping)
    node.wait_for(f"sacct -nXj {stepping} -o state | grep -q COMPLETED")


def test_after_the_upgrade_jobs_get_receipts_and_notes_and_the_monitor_names_an_escape(node):
    assert_healthy(node)
    seen, got_it, told = greedy(node)
    assert (seen, got_it) == (VIEW, False) and "the job ran into its cap" in told
    node.wait_for("sacct -anXP -o SystemComment | tail -1 | grep -q refused=yes")
    job = start(node, "sleep 600 | env SHARDGUARD_WROTE= take-gpu-memory --hold 6000")
    node.wait_for(f"grep -q 'over its budget of 4096 MiB' ~{USER}/{job}.out")
    await_metrics(node, job)


def test_uninstalling_leaves_nothing_of_either_release(node):
    node.sh(f"systemctl disable -q --now shardguard-watch; sed -i /shardguard/d {PLUGSTACK}")
    reconfigure(node)
    node.sh("systemctl restart slurmd; shardguard uninstall; rm -r /run/shardguard")
    assert_nothing_is_left(node)


def test_installing_the_deb_enables_nothing(node):
    node.sh("apt-get install -y -qq /srv/present.deb")
    assert node.run("systemctl is-enabled shardguard-watch").stdout == "disabled\n"
    assert greedy(node) == (16384, True, "")


def test_setup_finds_the_size_and_check_passes_its_line(node):
    line = json.loads(node.sh("shardguard setup --json"))["line"]
    assert line == "optional /usr/lib/slurm/spank_shardguard.so gpu_memory=a100:16384M shard_layouts=a100:4+4"
    node.sh(f"echo {line} mode=report >draft.conf; shardguard check --plugstack draft.conf")
    node.sh(f"cat draft.conf >>{PLUGSTACK}")
    reconfigure(node)
    node.sh("systemctl restart slurmd")
    assert_healthy(node)


def test_report_mode_caps_nothing_and_the_monitor_and_usage_name_the_job(node):
    seen, got_it, told = greedy(node)
    assert (seen, got_it) == (16384, True) and "report mode" in told
    assert "would_cap=3584M" in node.sh(f"cat {LOG}")
    node.sh("systemctl enable -q --now shardguard-watch")
    job = start(node, "until [ -e told ]; do sleep 1; done | take-gpu-memory --hold 6000")
    node.wait_for(f"grep -q 'over its budget of 4096 MiB' ~{USER}/{job}.out")
    assert f'job_id="{job}"' in node.sh("curl -s 127.0.0.1:9874/metrics")
    node.sh("sleep 5; touch told", USER)
    assert "cancel" not in output(node, job)
    node.wait_for(f"sacct -nXj {job} -o state | grep -q COMPLETED")
    report = json.loads(node.sh("shardguard usage --json", USER))
    assert job in [run["job"] for run in report["largest"]["over_budget"]]


def test_one_partition_is_enforced_and_then_all(node):
    edit_line(node, "mode=report", "partitions=debug")
    assert greedy(node) == (16384, True, "")
    assert greedy(node, "-p debug")[:2] == (VIEW, False)
    edit_line(node, " partitions=debug", "")
    seen, got_it, told = greedy(node)
    assert (seen, got_it) == (VIEW, False) and "the job ran into its cap" in told
    assert node.sh("srun --shard-mem=6G printenv SHARDGUARD_LIMIT_MB", USER) == "7680"


def test_a_job_on_the_second_gpu_is_held_there(node):
    start(node, "sleep 600", "--gres=shard:4")
    job = start(node, "sleep 600 | take-gpu-memory --hold 3000")
    node.wait_for("shardguard status | grep -q '3300 MiB'")
    gpus = json.loads(node.sh("shardguard status --json"))["gpus"]
    assert [(use["id"], use["used_bytes"] >> 20) for use in gpus[1]["jobs"]] == [(int(job), 3300)]
    assert "3300 MiB" in node.sh(f"shardguard status {job}", USER)


def test_an_ssh_login_shares_its_jobs_budget(node):
    node.sh("ln -s /usr/share/shardguard/shardguard-login.sh /etc/profile.d/shardguard.sh")
    assert node.run("ssh n1 true", USER).returncode != 0  # without a job
    start(node, "sleep 600 | take-gpu-memory --hold 2000")
    node.wait_for("shardguard status | grep -q '2300 MiB'")
    login = "ssh n1 \"bash -lc 'take-gpu-memory {}'\""
    assert f"{VIEW} MiB" in node.sh(login.format(1000), USER)
    assert "refused" in node.run(login.format(2000), USER).stderr
    node.sh("echo text >sent; scp sent n1:received; cmp sent received", USER)


def test_the_hardened_unit_cancels_only_the_job_that_left_its_cap(node):
    options = '--interval 2 --cancel-after 5 --admin-comment --on-event "cat >>/var/log/events"'
    node.sh(f"echo 'SHARDGUARD_WATCH_OPTIONS={options}' >/etc/default/shardguard-watch")
    node.sh("systemctl restart shardguard-watch")
    assert float(re.findall(r": (\d\.\d) ", node.sh("systemd-analyze security shardguard-watch"))[-1]) <= 4
    neighbour = start(node, "sleep 600 | take-gpu-memory --hold 3000")
    job = start(node, "sleep 600 | env SHARDGUARD_WROTE= take-gpu-memory --hold 6000")
    assert re.search(r"(?s)will be cancelled.*take-gpu-memory.*CANCELLED", output(node, job))
    events = [json.loads(line) for line in node.sh("cat /var/log/events").splitlines()]
    assert [(event["event"], event["job"]) for event in events] == [
        ("warning", int(job)),
        ("cancelled", int(job)),
    ]
    assert "shardguard" in node.sh(f"scontrol show job {job} | grep AdminComment")
    assert node.sh(f"squeue -h -j {neighbour} -o %T") == "RUNNING"


def test_a_job_keeps_its_budget_across_a_reconfigure_and_a_restart_of_slurmd(node):
    assert_budget_lasts(node, lambda: (reconfigure(node), node.sh("systemctl restart slurmd")))
    assert_healthy(node)


def test_all_comes_back_after_a_reboot(node):
    node.reboot()
    assert_healthy(node)
    assert greedy(node)[:2] == (VIEW, False)
    node.wait_for("curl -s 127.0.0.1:9874/metrics | grep -q 'launches_total.outcome=.capped.. 1'")
    assert node.sh("curl -s 127.0.0.1:9874/metrics | grep -c '^shardguard_source_up.* 0' || true") == "0"


def test_a_job_keeps_its_budget_across_a_debs_upgrade_from_the_last_release(node):
    node.sh("rm /etc/default/shardguard-watch")
    edit_line(node, " shard_layouts=[^ ]*", " layers=env,python,driver")
    node.sh(
        "apt-get install -y -qq --reinstall --allow-downgrades /srv/released.deb; systemctl restart slurmd"
    )
    assert node.sh("shardguard --version").endswith("0.2.0")
    assert_budget_lasts(
        node, lambda: node.sh("apt-get install -y -qq --reinstall /srv/present.deb; systemctl restart slurmd")
    )
    assert_healthy(node)
    assert node.sh("systemctl is-active shardguard-watch") == "active"
    assert greedy(node)[:2] == (16384, False)  # the line has kept its meaning


def test_removal_leaves_nothing(node):
    edit_line(node, "gpu_memory=", "mode=report quiet=yes gpu_memory=")
    assert greedy(node, "--shardguard=procs=2") == (16384, True, "")
    node.sh(f"systemctl disable -q --now shardguard-watch; sed -i /shardguard/d {PLUGSTACK}")
    node.sh("rm /etc/profile.d/shardguard.sh")
    reconfigure(node)
    node.sh("systemctl restart slurmd; apt-get purge -y -qq shardguard")
    assert_nothing_is_left(node)
