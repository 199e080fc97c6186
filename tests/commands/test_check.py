"""`shardguard check` on a real cluster, with each fault made on purpose."""

import json
import os
import shutil
import signal
import subprocess

import pytest

from shardguard.sandbox import config
from shardguard.sandbox.config import Layout
from tests.commands.running import MIB, copy_of, report, rows, shardguard
from tests.helpers.simgpu import SimulatedGpus


def found(cluster, level, *arguments, **options):
    """The messages of one level, as lines. The exit code and `ok` must agree with the faults."""
    result = shardguard(cluster, "check", "--json", *arguments, **options)
    answer = json.loads(result.stdout)
    has_fault = any(check["level"] == "fault" for check in answer["checks"])
    assert (result.returncode, answer["ok"]) == (int(has_fault), not has_fault)
    assert level == "fault" or not has_fault, answer
    return "\n".join(check["message"] for check in answer["checks"] if check["level"] == level)


def write_plugstack(cluster, text):
    line = cluster.installation.plugstack_line(f"state_dir={cluster.state_dir}")
    (cluster.etc / "plugstack.conf").write_text(text.format(line=line, plugin=cluster.installation.plugin))


@pytest.mark.parametrize("user", [None, "root"])
def test_a_sound_installation_passes_and_is_told_what_a_shard_is_worth(cluster, user):
    result = shardguard(cluster, "check", user=user)
    assert (result.returncode, rows(result.stdout)[-2]) == (0, "0 faults, 0 warnings"), result.stdout
    assert "1 a100 16384 MiB 4 4096 MiB 3584 MiB yes" in rows(result.stdout)
    assert "ok plugin srun loads it" in rows(result.stdout)
    assert report(cluster, "check", user=user)["gpus"][0]["cap_bytes"] == 3584 * MIB


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("", "the plugin is not enabled"),
        ("# {line}\n", "has no line for it"),
        ("{line} headrom=1G\n", "unknown setting 'headrom' in plugstack.conf; did you mean headroom?"),
        ("{line} headroom=lots\n", "plugstack.conf:1: bad setting headroom='lots'"),
        ("{line}\n{line}\n", "plugstack.conf:2 lists the plugin again"),
        ("optional /opt/spank_pyxis.so\n{line}\n", "lists /opt/spank_pyxis.so first; move shardguard's line"),
        ("optional /missing/spank_shardguard.so\n", "which is not a file here"),
        ("optional {plugin}\r\n", "ends in a carriage return"),
        ("# plugins\r{line}\r", "save the file with Unix line ends"),
        ("\ufeff{line}\n", "starts with a byte order mark"),
        ("{plugin}\n", "not with required, optional or include"),
    ],
)
def test_a_fault_in_plugstack_conf_is_named(cluster, text, says):
    write_plugstack(cluster, text)
    assert says in found(cluster, "fault")


@pytest.mark.parametrize(
    ("settings", "says"),
    [
        ("gpu_memory=h100:80G", "gpu_memory= names 'h100'"),
        ("exempt_users=nosuchuser", "'nosuchuser', who is no user here"),
        ("gpu_memory=8G", "GPU 1 has 16 GiB, but gpu_memory= says 8 GiB, so jobs get too little"),
        ("gpu_memory=17G", "--shard-mem can give less than was asked; write 16384M for its type"),
        ("shards_per_gpu=64", "GPU 0,1 is too small for a CUDA context of 512 MiB"),
        ("shards_per_gpu=64", "ask for at least 4 shards"),
    ],
)
def test_a_setting_that_is_valid_but_unwise_is_a_warning(cluster, settings, says):
    cluster.configure(settings)
    assert says in found(cluster, "warning")


@pytest.mark.parametrize(
    "settings", ["partitions=gpus", "partitions=gpu,gpus", "partitions=GPU", "exempt_partitions=gpus"]
)
def test_a_partition_that_slurm_does_not_have_is_a_fault(cluster, settings):
    cluster.configure(settings)
    assert "which Slurm does not list; it has gpu, other" in found(cluster, "fault")


def test_a_partition_without_nodes_is_no_fault(cluster, public_path):
    conf = public_path / "slurm.conf"
    conf.write_text((cluster.etc / "slurm.conf").read_text() + "PartitionName=soon\n")
    cluster.configure("partitions=gpu,soon")
    assert found(cluster, "fault", env={"SLURM_CONF": str(conf)}) == ""


@pytest.mark.parametrize("size", ["32G", "a100:32G"])
def test_a_size_above_the_cards_is_a_fault_and_raises_no_budget(cluster, size):
    cluster.configure(f"gpu_memory={size}")
    assert "GPU 1 has 16 GiB, but gpu_memory= says 32 GiB" in found(cluster, "fault")
    assert cluster.srun("--gres=shard:1").env["SHARDGUARD_LIMIT_MB"] == "3584"
    assert report(cluster, "fit", "6G")["gpus"][0]["shards"] == 2


def test_includes_are_followed_in_the_order_of_their_names(cluster):
    folder = cluster.etc / "plugstack.conf.d"
    folder.mkdir(mode=0o755)
    shutil.copy(cluster.etc / "plugstack.conf", folder / "10-shardguard.conf")
    (folder / "pyxis.conf").write_text("optional /opt/spank_pyxis.so\n")
    write_plugstack(cluster, "include plugstack.conf.d/*.conf\n")
    assert "it comes before spank_pyxis.so" in found(cluster, "ok")
    (folder / "pyxis.conf").rename(folder / "05-pyxis.conf")
    assert "05-pyxis.conf:1 lists /opt/spank_pyxis.so first" in found(cluster, "fault")


def test_a_draft_can_be_checked_before_it_is_in_use(cluster):
    draft = cluster.work / "draft.conf"
    draft.write_text((cluster.etc / "plugstack.conf").read_text().replace("optional", "required"))
    cluster.configure(None)
    assert "`required` fails every job" in found(cluster, "warning", "--plugstack", draft)


def build_for_another_release(installation):
    source = (
        'const unsigned plugin_version = 0x150800; const char plugin_name[] = "x", plugin_type[] = "spank";'
    )
    subprocess.run(
        ["cc", "-shared", "-xc", "-", "-o", installation.plugin], input=source.encode(), check=True
    )


@pytest.mark.parametrize(
    ("damage", "says"),
    [
        (build_for_another_release, "it was built for Slurm 21.08, but slurmd is"),
        (lambda at: at.plugin.write_text("not a library"), "Slurm cannot load the plugin"),
        (lambda at: at.policy.unlink(), "policy.so is missing; run `shardguard build`"),
        (
            lambda at: at.policy.write_text("not a library"),
            "policy.so: file too short; run `shardguard build`",
        ),
        (lambda at: next(at.packages.glob("_cffi_backend*")).write_text(""), "the policy: ImportError"),
        (lambda at: at.manifest.write_text("[]"), "build.json is damaged"),
        (lambda at: at.bindings.write_text("not a library"), "cannot load the bindings to Slurm"),
        (lambda at: at.packages.chmod(0o700), "python is closed to other users"),
        (lambda at: (at.packages / "shardguard/plan.py").chmod(0o600), "jobs cannot read"),
    ],
)
def test_a_damaged_installation_is_a_fault(cluster, public_path, damage, says):
    copy = copy_of(cluster.installation, public_path)
    damage(copy)
    write_plugstack(cluster, f"optional {copy.plugin} state_dir={cluster.state_dir}\n")
    assert says in found(cluster, "fault", user="root")


def test_a_state_dir_that_users_can_write_to_is_a_fault(cluster):
    cluster.configure(f"state_dir={cluster.work}")
    assert "users can write to" in found(cluster, "fault", "--node=n1")


def test_a_hung_nvml_and_a_frozen_controller_are_warnings(cluster, gpus):
    gpus.set_nvml_faults("hang")
    os.kill(cluster.pid("slurmctld"), signal.SIGSTOP)
    try:
        warnings = found(cluster, "warning", "--timeout=2")
    finally:
        os.kill(cluster.pid("slurmctld"), signal.SIGCONT)
    assert "sinfo did not answer within 2 s" in warnings and "NVML did not answer within 2 s" in warnings


def test_it_names_the_gpus_that_it_cannot_size_or_monitor(start_cluster, public_path):
    gpus = SimulatedGpus(public_path, memory_mib=[16384, 16384], mig=[1])
    warnings = found(start_cluster(gpus=gpus, layouts=[Layout.of([("a100", 4)] * 3)]), "warning")
    assert (
        "cannot monitor GPU 1: MIG" in warnings and "cannot monitor GPU 2: NVML does not list it" in warnings
    )
    assert "cannot size GPU 1,2" in warnings


def test_on_a_login_node_the_gpus_come_from_slurm_and_the_settings(cluster):
    cluster.configure("state_dir=/dev/null/state gpu_memory=40G")
    (gpu,) = report(cluster, "check")["gpus"]
    assert (gpu["index"], gpu["shard_bytes"], gpu["monitored"]) == (None, 10240 * MIB, None)


# In a mount namespace of its own, the sandbox's munged stands where a configless client looks for one.
CONFIGLESS = """
mount -t tmpfs tmpfs /run && mkdir /run/munge && ln -s "$0" /run/munge/munge.socket.2
[ ! -d /etc/slurm ] || mount -t tmpfs tmpfs /etc/slurm
unset SLURM_CONF
exec "$@"
"""


@pytest.mark.root
def test_a_configless_login_node_gets_plugstack_conf_from_the_controller(start_cluster, mocker):
    usual = config.slurm_conf  # its PlugStackConfig would lead a client to the disk
    mocker.patch.object(config, "slurm_conf", lambda *given: usual(*given).replace("PlugStackConfig", "#"))
    cluster = start_cluster("gpu_memory=40G", slurm_conf={"SlurmctldParameters": "enable_configless"})
    port = (cluster.etc / "slurm.conf").read_text().partition("SlurmctldPort=")[2].split()[0]
    inside = ["unshare", "--mount", "sh", "-ec", CONFIGLESS, cluster.folder / "munge/socket"]
    options = {"inside": inside, "user": "root", "env": {"SLURM_CONF_SERVER": f"127.0.0.1:{port}"}}
    assert "(configless)/plugstack.conf:1 enables" in found(cluster, "ok", **options)
    assert report(cluster, "fit", "10G", **options)["gpus"][0]["shards"] == 2


@pytest.mark.parametrize(
    ("damage", "says"),
    [
        (lambda text: "", "slurm.conf has no settings"),
        (lambda text: "# to be written\n", "slurm.conf has no settings"),
        (lambda text: text.replace("\n", "\r"), "slurm.conf has bare carriage returns"),
        (lambda text: "# ours\r" + text.replace("\n", "\r"), "slurm.conf has bare carriage returns"),
        (lambda text: "\ufeff" + text, "slurm.conf starts with a byte order mark"),
        (lambda text: "Include gone.conf\n" + text, "gone.conf, which does not exist"),
    ],
)
def test_a_slurm_conf_that_slurm_cannot_use_is_named_and_plugstack_conf_is_not(
    cluster, public_path, damage, says
):
    (public_path / "slurm.conf").write_bytes(damage((cluster.etc / "slurm.conf").read_text()).encode())
    env = {"SLURM_CONF": str(public_path / "slurm.conf")}
    assert cluster.run("timeout", "2", "sinfo", env=env).returncode != 0  # it waits a minute for an include
    (finding,) = report(cluster, "check", env=env, status=1)["checks"]
    assert finding["topic"] == "slurm.conf" and says in finding["message"]
    assert "plugstack" not in shardguard(cluster, "status", "--timeout=2", env=env).stderr


def test_windows_line_ends_in_slurm_conf_are_no_fault(cluster, public_path):
    (public_path / "slurm.conf").write_bytes(
        (cluster.etc / "slurm.conf").read_bytes().replace(b"\n", b"\r\n")
    )
    assert found(cluster, "fault", env={"SLURM_CONF": str(public_path / "slurm.conf")}) == ""


def test_exemptions_that_need_accounting_are_a_warning_without_it(cluster):
    cluster.configure("exempt_accounts=physics exempt_qos=high")
    assert "without slurmdbd: any user can name any account, and no job has a QOS" in found(
        cluster, "warning"
    )
