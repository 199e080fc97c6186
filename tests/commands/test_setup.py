"""`shardguard setup` on a cluster that has no plugin yet, and `usage` on one that has no accounting."""

import shutil

import pytest

from shardguard.errors import SlurmError
from shardguard.installation import Installation
from shardguard.sandbox.cluster import public_folder
from shardguard.sandbox.config import Layout
from shardguard.sizing.setup_sizes import parse_probe
from tests.commands.running import MIB, report, rows, shardguard
from tests.helpers.simgpu import SimulatedGpus

MIG_INSTANCE = "/proc/driver/nvidia/capabilities/gpu1/mig/gi7\n"


@pytest.fixture(scope="module")
def shared(start_module_cluster):
    """Each node's simulated card 0 has 40,000 MiB for CUDA, and its card 1 has 15,000."""
    folder = public_folder("shardguard-gpus-")
    gpus = SimulatedGpus(folder, [40000, 15000], reserved_mib=500)
    layouts = [Layout.of([("a100", 8)])] * 2 + [Layout.of([("a100", 0), ("t4", 0)])]
    yield start_module_cluster(plugin=False, gpus=gpus, layouts=layouts)
    shutil.rmtree(folder)


@pytest.fixture
def cluster(shared):
    shared.configure(None)
    return shared


def with_smi(cluster):
    return {"PATH": f"{cluster.gpus.folder}:{cluster.environment()['PATH']}"}


def test_it_announces_a_job_for_each_type_and_prints_a_line_that_lets_fit_answer(cluster):
    result = shardguard(cluster, "setup", env={**with_smi(cluster), "SLURM_JOB_ID": "99"})
    line = f"optional {cluster.installation.plugin} gpu_memory=a100:40000M,t4:15000M shard_layouts=a100:8"
    assert result.returncode == 0 and line in rows(result.stdout), result.stdout
    assert [said.split()[9] for said in result.stderr.splitlines()] == [
        "--gres=shard:a100:1",
        "--gres=gpu:a100:1",  # on the node without shards
        "--gres=gpu:t4:1",
    ]
    assert (cluster.etc / "plugstack.conf").read_text() == "\n"
    (cluster.work / "draft.conf").write_text(line)
    (answer,) = report(cluster, "fit", "6G", "--plugstack", cluster.work / "draft.conf")["gpus"]
    assert (answer["gres"], answer["memory_bytes"]) == ("--gres=shard:a100:2", 40000 * MIB)


def test_with_no_jobs_or_no_nvidia_smi_it_says_which_sizes_it_lacks(cluster):
    result = shardguard(cluster, "setup", "--no-jobs", env=with_smi(cluster))
    assert (result.returncode, result.stderr) == (1, "")
    assert "The size of the type t4 is unknown" in result.stdout and "gpu_memory=a100" not in result.stdout
    failing = cluster.work / "failing"
    failing.mkdir()
    (failing / "nvidia-smi").symlink_to("/bin/false")
    result = shardguard(cluster, "setup", env={"PATH": f"{failing}:{cluster.environment()['PATH']}"})
    assert result.returncode == 1 and "a100 n1, n2 ? srun failed" in " ".join(rows(result.stdout))


@pytest.mark.root
def test_write_keeps_the_other_lines_and_the_present_words_and_jobs_are_then_capped(cluster):
    path, plugin = cluster.etc / "plugstack.conf", cluster.installation.plugin
    path.write_text(
        f"# ours\nrequired {plugin} state_dir={cluster.state_dir} gpu_memory=t4:14G # why\n# end\n"
    )
    assert "cannot write" in report(cluster, "setup", "--write", "--no-jobs", status=3)["error"]
    line = f"required {plugin} state_dir={cluster.state_dir} gpu_memory=t4:14G,a100:40000M"
    line += " shard_layouts=a100:8"
    for _ in range(2):
        answer = report(cluster, "setup", "--write", user="root", env=with_smi(cluster))
        assert answer["written"] == str(path) and "layers" not in str(answer["notes"])
        assert path.read_text() == f"# ours\n{line} # why\n# end\n"
    assert cluster.srun("--gres=shard:1").env["SHARDGUARD_LIMIT_MB"] == str(5000 - 512)


def test_a_new_line_goes_before_a_container_plugin(cluster):
    draft = cluster.work / "new.conf"
    draft.write_text("required spank_pyxis.so\n")
    line = report(cluster, "setup", "--write", "--no-jobs", "--plugstack", draft, user="root", status=1)[
        "line"
    ]
    assert draft.read_text() == f"{line}\nrequired spank_pyxis.so\n"


def write(cluster, *flags, **options):
    return shardguard(cluster, "setup", "--write", "--no-jobs", *flags, user="root", **options)


def test_write_says_that_it_enforces_unless_it_is_to_report_and_ends_with_the_next_command(cluster):
    cluster.configure("mode=enforce gpu_memory=a100:40000M,t4:15000M")
    for flags, says, is_capped in (
        ([], "This line ENFORCES", True),
        (["--report"], "This line caps nothing", False),
        ([], "This line caps nothing", False),  # it never starts to enforce by itself
    ):
        output = write(cluster, *flags).stdout
        assert says in output and output.endswith("shardguard check --job\n")
        assert ("SHARDGUARD_LIMIT_MB" in cluster.srun("--gres=shard:1").env) == is_capped
    cluster.configure(None)
    assert "This line ENFORCES" in write(cluster).stdout
    cluster.configure(None)
    write(cluster, "--report")
    assert "mode=report" in (cluster.etc / "plugstack.conf").read_text().split()


def lay_out(cluster, text, encoding="utf-8"):
    """plugstack.conf, beside a sound file for it to include. Gives the contents of both."""
    rest = f"{cluster.installation.plugin} mode=report state_dir={cluster.state_dir}"
    (cluster.etc / "ours.conf").write_text(f"optional {rest}\n")
    text = text.format(rest=rest, plugin=cluster.installation.plugin)
    (cluster.etc / "plugstack.conf").write_bytes(text.encode(encoding, "surrogateescape"))
    return contents(cluster)


def contents(cluster):
    return b"\n".join((cluster.etc / name).read_bytes() for name in ("plugstack.conf", "ours.conf"))


@pytest.mark.parametrize(
    ("text", "encoding", "number", "cause"),
    [
        ("optional {rest}\n", "utf-8-sig", 1, "byte order mark"),
        ("optional {rest}\n", "utf-16", 1, "UTF-16"),
        ("# ours\nOptional {rest}\n", "utf-8", 2, "starts with 'Optional'"),
        ("optional\xa0{rest}\n", "utf-8", 1, "starts with 'optional\\xa0"),
        ("optional {plugin}\xa0mode=report\n", "utf-8", 1, "its path has '\\xa0'"),
        ('optional "{plugin}" mode=report\n', "utf-8", 1, "no quotes"),
        ("optional {plugin}\n  mode=report\n", "utf-8", 2, "starts with 'mode=report'"),
        ("# ours\r\ninclude our*.conf\r\n", "utf-8", 2, "ends in a carriage return"),
        ("# ours\rinclude ours.conf\r", "utf-8", 1, "Unix line ends"),
        ("Include ours.conf\n", "utf-16", 1, "UTF-16"),
        ("include \u201cours.conf\u201d\n", "utf-8", 1, "no quotes"),
    ],
)
def test_a_line_of_ours_that_slurm_ignores_is_named_and_no_second_one_is_written(
    cluster, text, encoding, number, cause
):
    before = lay_out(cluster, text, encoding)
    named = f"Slurm ignores {cluster.etc}/plugstack.conf:{number}, as "
    result = write(cluster)
    assert result.returncode == 3 and named in result.stderr and cause in result.stderr
    assert contents(cluster) == before
    checks = report(cluster, "check", status=1)["checks"]
    assert any(check["level"] == "fault" and named in check["message"] for check in checks)


def test_a_file_in_utf_16_gets_no_line_in_utf_8(cluster):
    before = lay_out(cluster, "optional spank_pyxis.so\n", "utf-16")
    assert "UTF-16" in write(cluster).stderr and contents(cluster) == before


@pytest.mark.parametrize(
    "text",
    [
        "# caf\udce9\r\noptional {rest} # why\r\noptional other.so a=b\r\n",
        "\n\n\toptional\t{rest}  \noptional other.so",
        "include ours.conf # why\r\n",
    ],
)
def test_a_file_that_slurm_reads_though_it_is_untidy_loses_nothing(cluster, text):
    before = lay_out(cluster, text)
    assert "This line caps nothing" in write(cluster).stdout
    assert contents(cluster).replace(b" shard_layouts=a100:8", b"", 1).split() == before.split()


def test_it_does_not_write_where_the_next_upgrade_would_drop_the_settings(cluster, public_path):
    shipped = Installation(public_path).conf
    shipped.parent.mkdir(parents=True)
    shutil.copy(cluster.installation.conf, shipped)
    lay_out(cluster, f"include {shipped}\n")
    assert "an upgrade would reset" in write(cluster, "--report").stderr
    assert "mode=report" not in shipped.read_text()


def test_a_file_that_is_edited_while_the_sizes_are_found_is_left_alone(cluster, public_path):
    lay_out(cluster, "optional {rest}\n")
    srun = public_path / "srun"
    srun.write_text(f"#!/bin/sh\nsed -i '1i optional other.so' {cluster.etc}/plugstack.conf\n")
    srun.chmod(0o755)
    env = {"PATH": f"{public_path}:{cluster.environment()['PATH']}"}
    error = report(cluster, "setup", "--write", user="root", env=env, status=3)["error"]
    assert "has changed meanwhile" in error and contents(cluster).startswith(b"optional other.so\n")


def test_one_node_does_not_stand_for_another_whose_cards_are_smaller(cluster):
    folder = cluster.work / "by-node"
    folder.mkdir()
    smi = folder / "nvidia-smi"
    smi.write_text(
        '#!/bin/sh\ncase $SLURMD_NODENAME in n2) m=40960;; *) m=81920;; esac; echo "0, GPU-a, $m"\n'
    )
    smi.chmod(0o755)
    cluster.wait_until_empty()
    answer = report(cluster, "setup", env={"PATH": f"{folder}:{cluster.environment()['PATH']}"}, status=1)
    assert "a100" not in answer["gpu_memory"] and "a100 differ in size" in answer["notes"][0]


def test_a_type_whose_cards_differ_in_size_is_left_out(start_cluster, public_path):
    """gpu_memory= overrules the nodes, so one size would give the larger cards' jobs too little."""
    gpus = SimulatedGpus(public_path, [40000, 80000])
    answer = report(start_cluster(gpus=gpus), "setup", status=1)
    assert "gpu_memory" not in answer["line"] and "a100 differ in size" in answer["notes"][0]


@pytest.mark.parametrize(
    ("output", "mib"),
    [
        ("gpu=0\n0, GPU-a, 40960, 620\n", 40340),
        ("gpu=3\n0, GPU-a, 40960, [N/A]\n", 40960),
        ("gpu=GPU-b\nField is not valid\n0, GPU-a, 40960\n1, GPU-b, 16384\n", 16384),
        ("gpu=\n0, GPU-a, 40960\n1, GPU-b, 16384\n", None),
        ("gpu=0\n0, GPU-a, [N/A], [N/A]\n", None),
    ],
)
def test_the_size_is_that_of_the_jobs_card_less_what_the_driver_reserves(output, mib):
    if mib:
        assert parse_probe(output) == mib
    else:
        with pytest.raises(SlurmError):
            parse_probe(output)


@pytest.mark.parametrize(
    ("output", "types", "says"),
    [
        ("gpu=0\n0, GPU-a, 40960\n1, GPU-b, 16384\n", ["", ""], "cards differ in size"),
        (f"gpu=0\n0, GPU-a, 40960\n{MIG_INSTANCE}", ["a100", "a100"], "has MIG instances"),
    ],
)
def test_one_card_does_not_stand_for_smaller_gpus_of_the_same_type(output, types, says):
    with pytest.raises(SlurmError, match=says):
        parse_probe(output, types)
    assert parse_probe(output, [types[0], "1g.5gb"]) == 40960


def test_usage_names_the_settings_to_turn_on(cluster):
    error = report(cluster, "usage", status=3)["error"]
    needs = ("accounting_storage/slurmdbd", "gres/gpu,gres/shard")
    assert all(need in error for need in (*needs, "--prometheus URL"))


def test_where_slurm_conf_lists_shards_without_a_type_the_job_asks_for_a_gpu(start_cluster, public_path):
    """sinfo shows them with their GPU's type, but a job that names it gets no step."""
    layout = Layout("gpu:a100:1,shard:4", ("Name=gpu Type=a100 File=/dev/nvidia0", "Name=shard Count=4"))
    cluster = start_cluster(plugin=False, gpus=SimulatedGpus(public_path, [40000]), layouts=[layout])
    result = shardguard(cluster, "setup", env=with_smi(cluster))
    assert "gpu_memory=a100:40000M" in result.stdout and "--gres=gpu:a100:1" in result.stderr
