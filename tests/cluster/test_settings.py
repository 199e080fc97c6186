"""Each setting of the plugstack line."""

import pytest

from shardguard.frameworks import alloc_conf
from tests.cluster.shorthand import NOTICE, ONE, SHOW, SRUN, caps, ours, said
from tests.helpers import cases


@pytest.mark.parametrize(
    ("settings", "fraction", "mib"),
    [
        ("", "0.25", None),
        ("gpu_memory=16G headroom=0", "0.25", "4096"),
        ("gpu_memory=16384 headroom=1.5GiB", "0.15625", "2560"),
        ("gpu_memory=16gb headroom=3G", "0.125", "2048"),
        ("gpu_memory=t4:16G,A100:80G", "0.24375", "19968"),
        ("gpu_memory=t4:16G", "0.25", None),
        ("shards_per_gpu=10", "0.1", None),
        ("shards_per_gpu=a100:3", "0.333333", None),
        ("shards_per_gpu=t4:3", "0.25", None),
        ("shards_per_gpu=1", None, None),
        ("gpu_memory=16G\r", ONE, "3584"),
    ],
)
def test_the_cap_follows_the_sizes(cluster, settings, fraction, mib):
    cluster.configure(settings)
    env = cluster.srun("--gres=shard:1").env
    assert (env.get("SHARDGUARD_FRACTION"), env.get("SHARDGUARD_LIMIT_MB")) == (fraction, mib)


def test_an_unknown_size_gives_percentages(cluster):
    cluster.configure("")
    result = cluster.srun("--gres=shard:1")
    assert result.env["CUPY_GPU_MEMORY_LIMIT"] == result.env["JULIA_CUDA_HARD_MEMORY_LIMIT"] == "25%"
    assert "FLAGS_gpu_memory_limit_mb" not in result.env
    assert "25% of the GPU's memory (1 of 4 shards of one a100)" in result.stderr


def test_under_view_a_percentage_is_of_the_real_card(cluster):
    cluster.configure("")
    result = cluster.run("srun", "--gres=shard:1", "--shardguard=procs=2", "shardguard", "explain")
    assert "has 25% of the GPU's memory, 12.5% per process" in result.stderr
    assert "The cap is 12.5% of the GPU's memory per process" in result.stdout


def test_report_mode_tells_and_logs_but_caps_nothing(cluster):
    cluster.configure("gpu_memory=16G mode=report")
    result = cluster.srun("--gres=shard:1")
    assert ours(result.env) == {}
    [notice] = said(result.stderr)
    assert "report mode: this job would get 4 GiB" in notice
    assert "cap=none reason=report_mode would_cap=3584M" in cluster.logged()[-1]


@pytest.mark.parametrize("setting", ["partitions=debug,gpu", "exempt_partitions=debug,other"])
def test_other_partitions_are_only_logged_unless_the_job_volunteers(cluster, setting):
    cluster.configure(f"gpu_memory=16G {setting}")
    assert cluster.srun("--gres=shard:1").env["SHARDGUARD_FRACTION"] == ONE
    result = cluster.srun("--gres=shard:1", "--partition=other")
    assert (ours(result.env), result.stderr) == ({}, "")
    assert "reason=other_partition would_cap=3584M" in cluster.logged()[-1]
    for flags, env in ((["--shardguard=on"], {}), ([], {"SHARDGUARD": "on"})):
        result = cluster.srun("--gres=shard:1", "--partition=other", *flags, env=env)
        assert result.env["SHARDGUARD_FRACTION"] == ONE


def test_an_exempt_user_or_account_has_no_cap(cluster):
    cluster.configure(f"exempt_users=someone_else,{cluster.user}")
    assert ours(cluster.srun("--gres=shard:1").env) == {}
    assert cluster.logged()[-1].endswith("reason=exempt_user")
    cluster.configure("exempt_users=someone_else exempt_accounts=Staff")
    assert ours(cluster.srun("--gres=shard:1", "--account=staff").env) == {}
    assert cluster.logged()[-1].endswith("reason=exempt_account")
    assert ours(cluster.srun("--gres=shard:1", "--account=students").env) != {}


def test_a_jobs_own_variables_exempt_nobody(cluster):
    cluster.configure(
        "gpu_memory=16G exempt_users=someone_else exempt_accounts=staff exempt_qos=high partitions=gpu"
    )
    claims = "SLURM_JOB_USER=someone_else,USER=someone_else,"
    claims += "SLURM_JOB_ACCOUNT=staff,SLURM_JOB_QOS=high,SLURM_JOB_PARTITION=other"
    assert cluster.srun("--gres=shard:1", f"--export=ALL,{claims}").env["SHARDGUARD_FRACTION"] == ONE


@pytest.mark.parametrize("quiet", ["no", "yes"])
def test_an_opt_out_that_is_not_allowed_is_ignored_and_the_user_is_told(cluster, quiet):
    cluster.configure(f"gpu_memory=16G allow_off=no quiet={quiet}")
    result = cluster.srun("--gres=shard:1", "--shardguard=off")
    assert result.env["SHARDGUARD_FRACTION"] == ONE
    ignored = "shardguard: this site ignores --shardguard=off (allow_off=no)"
    assert said(result.stderr) == ([ignored] if quiet == "yes" else [NOTICE, ignored])


def test_quiet_drops_the_notice_but_not_the_log_line(cluster):
    cluster.configure("gpu_memory=16G quiet=yes")
    assert cluster.srun("--gres=shard:3").stderr == ""
    assert "shards=3/4" in cluster.logged()[-1]


@pytest.mark.parametrize(
    ("own", "expected"),
    [({}, "True"), ({"PYTORCH_ALLOC_CONF": "expandable_segments:False"}, "False")],
)
def test_expandable_segments_is_added_where_the_user_has_not_set_it(cluster, own, expected):
    cluster.configure("gpu_memory=16G expandable_segments=yes")
    value = cluster.srun("--gres=shard:1", env=own).env["PYTORCH_ALLOC_CONF"]
    assert value == f"expandable_segments:{expected},per_process_memory_fraction:{ONE}"


@pytest.mark.parametrize(
    ("layers", "variables", "holds"),
    [
        ("env", {"PYTORCH_ALLOC_CONF"}, "4 GiB of GPU memory, 3.5 GiB per process ("),
        ("python", {"PYTHONPATH"}, "4 GiB of GPU memory, 3.5 GiB per process ("),
        ("driver", {"LD_PRELOAD"}, "4 GiB of GPU memory ("),
        (
            "driver,python,env",
            {"PYTORCH_ALLOC_CONF", "PYTHONPATH", "LD_PRELOAD"},
            "4 GiB of GPU memory (",
        ),
    ],
)
def test_each_layer_works_alone_and_the_notice_says_what_it_holds(cluster, layers, variables, holds):
    cluster.configure(f"gpu_memory=16G layers={layers}")
    result = cluster.srun("--gres=shard:1")
    assert {"PYTORCH_ALLOC_CONF", "PYTHONPATH", "LD_PRELOAD"} & result.env.keys() == variables
    [notice] = result.stderr.splitlines()
    assert holds in notice


def test_a_users_own_preload_is_kept_and_comes_back(cluster):
    cluster.configure("layers=driver quiet=yes")
    given = "grep -z ^LD_PRELOAD= /proc/self/environ"
    script = f"{given}; printenv -0 LD_PRELOAD; {SRUN} --shardguard=off {given}"
    output = cluster.sbatch(script, "--gres=shard:1", env={"LD_PRELOAD": "libm.so.6"})
    assert output.split("\0")[:-1] == [
        f"LD_PRELOAD={cluster.installation.guard}:libm.so.6",
        "libm.so.6",
        "LD_PRELOAD=libm.so.6",
    ]


def test_the_variable_that_hides_the_cap_is_moved_only_without_the_hook(cluster):
    own = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    assert (
        cluster.srun("--gres=shard:1", env=own).env["PYTORCH_CUDA_ALLOC_CONF"] == "expandable_segments:True"
    )
    cluster.configure("gpu_memory=16G layers=env")
    env = cluster.srun("--gres=shard:1", env=own).env
    assert "PYTORCH_CUDA_ALLOC_CONF" not in env
    assert env["PYTORCH_ALLOC_CONF"] == f"expandable_segments:True,per_process_memory_fraction:{ONE}"


@pytest.mark.parametrize("variable", ["PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"])
def test_every_recorded_allocator_value_launches_with_a_cap(cluster, variable):
    cluster.configure("gpu_memory=16G layers=env quiet=yes on_error=fail")
    for case in cases.load("alloc_conf")["cases"]:
        result = cluster.srun("--gres=shard:1", env={variable: case["value"]})
        settings, broken = alloc_conf.parse(result.env["PYTORCH_ALLOC_CONF"])
        assert (float(settings[alloc_conf.FRACTION]) <= float(ONE), broken) == (True, []), case
        assert ("ABORT" not in case["torch_2_10"]) or variable in result.stderr, case


@pytest.mark.parametrize(
    ("word", "named"),
    [
        ("headrom=1G", "unknown setting 'headrom' in plugstack.conf; did you mean headroom?"),
        ("headroom=lots", "headroom='lots'"),
        ("layers=env,kernel", "layers='env,kernel'"),
        ("timeout=0", "timeout='0'"),
        ("state_dir=run", "state_dir='run'"),
        ("quiet", "quiet=VALUE"),
    ],
)
@pytest.mark.parametrize("on_error", ["run", "fail"])
def test_a_bad_setting_gives_one_line_that_names_it(cluster, word, named, on_error):
    cluster.configure(f"{word} on_error={on_error}")
    result = cluster.run("sh", "-c", f"{SRUN} -n3 --gres=shard:1 {SHOW}")
    [line] = said(result.stderr)
    assert named in line
    assert (result.returncode, caps(result.stdout)) == ((0, ["none"] * 3) if on_error == "run" else (1, []))


def test_of_two_lines_for_the_plugin_the_first_counts(cluster):
    cluster.configure("gpu_memory=16G on_error=fail")
    with open(cluster.etc / "plugstack.conf", "a") as plugstack:
        print(cluster.installation.plugstack_line("gpu_memory=80G on_error=fail"), file=plugstack)
    result = cluster.srun("--gres=shard:1", "--shardguard=on")
    assert (result.env["SHARDGUARD_FRACTION"], len(said(result.stderr))) == (ONE, 1)
