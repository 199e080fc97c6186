"""The rollout of docs/installing.md on one production-like node. The tests run in order and share it."""

import json
import re

import pytest

from tests.site.node.machine import Machine

USER = "trainer"
PLUGSTACK = "/etc/slurm-controller/plugstack.conf"
LOG = "/var/log/slurm/slurmd.log"
AGENT = "pgrep -f 'agent[.]main'"


@pytest.fixture(scope="module")
def machine(public_module_path):
    with Machine(public_module_path).running() as running:
        yield running


@pytest.fixture
def node(machine):
    yield machine
    machine.sh(f"scancel -u {USER}")
    machine.wait_for('[ -z "$(squeue -h)" ]')
    assert machine.sh("sinfo -h -R") == ""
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
    assert len(node.sh(AGENT).split()) == 1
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


def test_the_node_is_as_sites_run_it(node):
    assert node.sh("stat -fc %T /sys/fs/cgroup") == "cgroup2fs"
    assert node.sh("ls /sys/class/net") == "lo"
    assert node.sh("ls /etc/slurm/*.conf 2>/dev/null | grep -c slurm.conf || true") == "0"
    assert len(node.sh("srun --gres=shard:1 nvidia-smi -L", USER).splitlines()) == 1
    assert node.sh("touch /tmp/of-the-host; srun ls /tmp", USER) == ""
    assert greedy(node)[:2] == (16384, True)


def test_installing_the_deb_enables_nothing(node):
    node.sh("apt-get install -y -qq /srv/present.deb")
    assert node.run("systemctl is-enabled shardguard-watch").stdout == "disabled\n"
    assert greedy(node) == (16384, True, "")


def test_setup_finds_the_size_and_check_passes_its_line(node):
    line = json.loads(node.sh("shardguard setup --json"))["line"]
    assert line == "optional /usr/lib/slurm/spank_shardguard.so gpu_memory=a100:16384M"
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
    assert greedy(node, "-p debug")[:2] == (4096, False)
    edit_line(node, " partitions=debug", "")
    seen, got_it, told = greedy(node)
    assert (seen, got_it) == (4096, False) and "the job ran into its cap" in told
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
    assert f"{4096 - 900} MiB" in node.sh(login.format(1000), USER)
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


# Holds 2000 MiB, and once the file `go` exists starts a step that fits beside that, and one that does not.
ACROSS = (
    "until [ -e done ]; do sleep 1; done | take-gpu-memory --hold 2000 & "
    "until [ -e go ]; do sleep 1; done; "
    'for mib in 1000 2500; do srun take-gpu-memory $mib; echo "$mib gave $?"; done; '
    "touch done; wait; rm go done"
)


def assert_budget_lasts(node, change):
    job = start(node, ACROSS)
    node.wait_for(f"grep -q MiB ~{USER}/{job}.out")
    change()
    node.sh("touch go", USER)
    text = output(node, job)
    assert re.findall(r"\d+ gave \d+", text) == ["1000 gave 0", "2500 gave 1"], text
    assert "shardguard: job=" not in text


def test_a_job_keeps_its_budget_across_a_reconfigure_and_a_restart_of_slurmd(node):
    assert_budget_lasts(node, lambda: (reconfigure(node), node.sh("systemctl restart slurmd")))
    assert_healthy(node)


def test_all_comes_back_after_a_reboot(node):
    node.reboot()
    assert_healthy(node)
    assert greedy(node)[:2] == (4096, False)
    node.wait_for("curl -s 127.0.0.1:9874/metrics | grep -q 'launches_total.outcome=.capped.. 1'")
    assert node.sh("curl -s 127.0.0.1:9874/metrics | grep -c '^shardguard_source_up.* 0' || true") == "0"


def test_a_job_keeps_its_budget_across_an_upgrade_from_the_last_release(node):
    node.sh("rm /etc/default/shardguard-watch")
    edit_line(node, ",view", "")
    node.sh("apt-get install -y -qq --allow-downgrades /srv/released.deb; systemctl restart slurmd")
    assert node.sh("shardguard --version").endswith("0.1.0")
    assert_budget_lasts(
        node, lambda: node.sh("apt-get install -y -qq /srv/present.deb; systemctl restart slurmd")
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
    assert greedy(node) == (16384, True, "")
    assert (
        node.sh(
            "find /etc /usr /var/lib -iname '*shardguard*'; pgrep -af 'shard[g]uard' | grep -v find || true"
        )
        == ""
    )
