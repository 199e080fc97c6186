import pytest

from shardguard.inventory import gres_report, inventory, slurmd
from shardguard.inventory.device import Device

AUTODETECTED = """
slurmd: gpu/nvml: _get_system_gpu_list_nvml: 2 GPU system device(s) detected
slurmd: Gres Name=gpu Type=a100 Count=2 Index=0 ID=7696487 File=/dev/nvidia[0-1] Cores=0-15 CoreCnt=64
slurmd: Gres Name=gpu Type=1g.5gb Count=1 Index=22 ID=7696487 File=/dev/nvidia2,/dev/nvidia-caps/nvidia-cap22
slurmd: Gres Name=shard Type=(null) Count=9 Index=0 ID=1918986455 File=/dev/nvidia[0-1] Links=(null)
slurmd: Gres Name=mps Type=(null) Count=100 ID=7565421 Links=(null)
"""


def test_ranges_and_mig_instances_are_read():
    assert [(gpu.shards, gpu.type, gpu.file, gpu.mig) for gpu in gres_report.parse(AUTODETECTED)] == [
        (4, "a100", "/dev/nvidia0", False),
        (5, "a100", "/dev/nvidia1", False),
        (0, "1g.5gb", "/dev/nvidia-caps/nvidia-cap22", True),
    ]


@pytest.mark.parametrize(
    ("arguments", "node", "dynamic_conf"),
    [
        (["-D", "-s"], "", None),
        (["--systemd", "--conf-server", "ctl:6817", "-N", "gpu7"], "gpu7", None),
        (["-DNgpu7", "-f", "/etc/-N"], "gpu7", None),
        (["-Z", "--conf", "Gres=gpu:2,shard:8 Feature=x"], "host.example", "Gres=gpu:2,shard:8 Feature=x"),
        (["-DZ", "-N", "gpu7"], "gpu7", ""),
        (["-F", "--conf=Gres=gpu:2"], "", None),
        (["-DFNvidia"], "", None),
        (["-NFast"], "Fast", None),
    ],
)
def test_the_daemons_flags_tell_which_node_it_is(mocker, arguments, node, dynamic_conf):
    mocker.patch("socket.gethostname", return_value="host.example")
    daemon = slurmd.Slurmd.started_as("/usr/sbin/slurmd (deleted)", arguments)
    assert (daemon.program, daemon.node, daemon.dynamic_conf) == ("/usr/sbin/slurmd", node, dynamic_conf)


@pytest.mark.parametrize(
    "files", ["/dev/nvidia1,/dev/nvidia-caps/nvidia-cap[21-22]", "/dev/nvidia1,/dev/nvidia-caps/nvidia-cap22"]
)
def test_the_multiple_files_of_one_gpu_are_one_device(files):
    lines = [
        f"Gres Name={name} Type=mig Count={n} ID=1 File={files}" for name, n in (("shard", 4), ("gpu", 1))
    ]
    (gpu,) = gres_report.parse("\n".join(lines))
    assert (gpu.shards, gpu.file, gpu.mig) == (4, "/dev/nvidia-caps/nvidia-cap22", True)


@pytest.mark.parametrize(
    ("lines", "node"),
    [
        ("NodeName=a[1-3] NodeHostname=h[6-8]\nNodeName=b NodeHostname=localhost", "a2"),
        ("NodeName=h[1-9]", "h7"),
        ("NodeName=h7 NodeHostname=other\nNodeName=a NodeHostname=h7.example", "a"),
        ("NodeName=h7-ib\nNodeName=localhost", "h7-ib"),
    ],
)
def test_slurm_conf_gives_the_hosts_node(tmp_path, monkeypatch, mocker, lines, node):
    (tmp_path / "slurm.conf").write_text(lines)
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))
    mocker.patch("socket.gethostname", return_value="h7.example")
    mocker.patch("socket.gethostbyname_ex", return_value=("h7.example", ["h7-ib"], []))
    daemon = slurmd.Slurmd.started_as("slurmd", ["-D"])
    daemon.find_name(60)
    assert daemon.node == node


def test_included_files_are_watched_too(tmp_path, monkeypatch):
    (tmp_path / "slurm.conf").write_text("Include nodes.conf # the nodes\n")
    (tmp_path / "nodes.conf").write_text(f"include {tmp_path}/slurm.conf\n")
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))
    kept = inventory.Inventory([], slurmd.Slurmd("slurmd", "n1").stamps())
    assert kept.is_current()
    (tmp_path / "nodes.conf").write_text("NodeName=n1\n")
    assert not kept.is_current()


STORED = (
    b"shardguard-inventory\t1\nstamp\t/etc/gres.conf\t1:2\ngpu\t4\ta100\t/dev/nvidia0\t0\tGPU-8f\t1024\nend\n"
)


def test_the_file_format():
    kept = inventory.Inventory(
        [Device(4, "a100", "/dev/nvidia0", False, "GPU-8f", 1024)], {"/etc/gres.conf": "1:2"}
    )
    assert inventory.encode(kept) == inventory.encode(inventory.decode(STORED)) == STORED


def test_no_part_of_a_file_passes_for_an_inventory():
    assert [length for length in range(len(STORED)) if inventory.decode(STORED[:length])] == []


def test_another_users_file_is_no_inventory(tmp_path):
    (tmp_path / "inventory").write_bytes(STORED)
    owner = tmp_path.stat().st_uid
    assert inventory.load(str(tmp_path), ".", owner)
    assert not inventory.load(str(tmp_path), ".", owner + 1)
