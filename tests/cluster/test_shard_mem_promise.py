"""On generated clusters, no GPU gives a `--shard-mem` request from a login node less than it asked for.

The judge here knows each GPU's true size and shards, and uses none of the product's arithmetic. Most clusters
exist only as Slurm's files and listings. One is real, and shows that the judge places jobs as Slurm does.
"""

import random
import re
from fractions import Fraction
from typing import NamedTuple

import pytest

from shardguard.errors import ShareError
from shardguard.plan import Plan
from shardguard.sandbox.config import Layout
from shardguard.settings import Settings
from shardguard.sizing import setup_sizes, shard_mem
from shardguard.sizing.requests import remedy
from shardguard.slurm import listing
from shardguard.slurm.site import Site
from tests.cluster.shorthand import caps, said, slurm_release
from tests.commands.running import report, shardguard
from tests.helpers.clusters import wait_for
from tests.helpers.quick import QUICK
from tests.helpers.simgpu import SimulatedGpus

MIB = {"a100": 81920, "t4": 15360, "l4": 23034, "3g.40gb": 40192, "1g.10gb": 9728}
SIZES = "gpu_memory=" + ",".join(f"{name}:{mib}M" for name, mib in MIB.items())
SHOW = 'echo "on=$SLURMD_NODENAME cap=${SHARDGUARD_LIMIT_MB:-none} gpu=$SLURM_JOB_GPUS"'


class Gpu(NamedTuple):
    type: str
    shards: int

    def gives(self, shards, procs=1, headroom=512):
        """MiB for each process, by the manual's formula."""
        part = Fraction(MIB[self.type] * shards, self.shards * procs)
        return part if shards == self.shards else max(part - headroom, part / 2)

    def takes(self, gpu_type, shards):
        return gpu_type in ("", self.type) and shards <= self.shards


def generate(rng, counts):
    """A node's GPUs, in Slurm's order. Each type has some shards."""
    gpus = []
    for name in rng.sample(sorted(MIB), rng.choice((1, 1, 1, 2, 3))):
        first, others = rng.choice(counts), rng.choice((0, 1, 1, 3))
        choices = rng.choice(([first], [first], [first, 0], [0, *counts]))
        own = [first, *rng.choices(choices, k=others)]
        gpus += [Gpu(name, shards) for shards in rng.sample(own, len(own))]
    return gpus


def parse(flag):
    gpu_type, shards = re.fullmatch(r"(?:gres[:/])?shard:(?:(.+):)?(\d+)", flag).groups("")
    return gpu_type, int(shards)


def listed(rng, name, gpus, is_new):
    """The node's line. An older Slurm, or a node that has yet to register, does not show the GPUs' counts."""
    gres, used = Layout.of(gpus).gres, []
    for gpu_type in dict.fromkeys(gpu.type for gpu in gpus):
        counts = ",".join(f"{rng.randint(0, n)}/{n}" for own, n in gpus if own == gpu_type)
        used.append(f"shard:{gpu_type}:0({counts if is_new else 'IDX:N/A'})")
    if not is_new and rng.random() < 0.1:
        gres = re.sub(",shard:.*", f",shard:{sum(gpu.shards for gpu in gpus)}", gres)
    return f"{name} all,p{int(name[1:]) % 2} {gres} {','.join(used)} \n"


@pytest.mark.parametrize("seed", range(4))
def test_no_gpu_of_a_generated_cluster_gives_less(seed, tmp_path, monkeypatch):
    rng, granted = random.Random(seed), 0
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))
    (tmp_path / "slurm.conf").write_text("ClusterName=generated\n")
    clusters = 50 if QUICK else 500
    for _ in range(clusters):
        counts = rng.choice(((2, 4, 8), (1, 2, 3, 4, 5, 6), (7, 24, 80, 1000)))
        nodes = {f"n{n}": generate(rng, counts) for n in range(rng.randint(2, 6))}
        is_new, has_setup, headroom = rng.random() < 0.3, rng.random() < 0.8, rng.choice((0, 512, 512, 2048))
        text = "".join(listed(rng, name, gpus, is_new) for name, gpus in nodes.items())
        # gres.conf may lack a node, and gpu_memory= may have a size for all cards, but not for MIG.
        described = [name for name in nodes if rng.random() < 0.95]
        lines = [f"NodeName={name} {line}\n" for name in described for line in Layout.of(nodes[name]).lines]
        (tmp_path / "gres.conf").write_text("".join(lines))
        sizes = SIZES if rng.random() < 0.8 else "gpu_memory=t4:15360M,l4:23034M,81920M"
        words, notes = [sizes, f"headroom={headroom}", f"state_dir={tmp_path}/none"], []
        if has_setup:
            seen = listing.parse_nodes(text)
            words.append(
                "shard_layouts=" + setup_sizes.shard_layouts(Site(None, 5), Settings(words), seen, notes)
            )
        is_ordinary = (
            len(described) == len(nodes) and ",shard:" in text and not re.search(r",shard:\d+ ", text)
        )
        assert not (is_ordinary and notes), (nodes, notes)

        for _ in range(10):
            procs, node = rng.choice((1, 1, 3)), rng.choice(sorted(nodes))
            near = rng.choice([gpu for gpu in nodes[node] if gpu.shards])  # sizes at the edge of a count
            size = max(int(near.gives(rng.randint(1, near.shards), procs, headroom)) + rng.randint(-1, 1), 1)
            where, names = rng.choice(
                [
                    ({}, nodes),
                    ({"nodelist": node}, [node]),
                    ({"exclude": node}, nodes.keys() - {node}),
                    ({"partition": "p1"}, list(nodes)[1::2]),
                ]
            )
            gpus = [gpu for name in names for gpu in nodes[name] if gpu.shards]
            given = {"size": f"{size}M", "option": f"procs={procs},quiet", "listing": text, "default": "all"}
            case = (nodes, words, size, procs, where)
            try:
                gpu_type, shards = parse(shard_mem.answer({**given, **where}, words, [])["gres"])
            except ShareError as error:
                is_known = sizes == SIZES and (is_new or is_ordinary)
                fits = any(MIB[gpu.type] >= size * procs for gpu in gpus)
                assert not (is_known and fits), (case, error)
                continue
            granted += 1
            for gpu in gpus:
                assert not gpu.takes(gpu_type, shards) or gpu.gives(shards, procs, headroom) >= size, (
                    case,
                    gpu,
                )
    assert granted > 6 * clusters


# Two of four GPUs have shards; 8 and 2; the same totals, spread evenly; and generated ones.
SAMPLE = random.Random(11)
NODES = [[Gpu("t4", n) for n in counts] for counts in ((4, 4, 0, 0), (8, 2), (5, 5))]
NODES += [generate(SAMPLE, (2, 3, 4)) for _ in range(3)]


@pytest.fixture(scope="module")
def real(start_module_cluster):
    return start_module_cluster(SIZES, layouts=[Layout.of(gpus) for gpus in NODES])


def login_node(cluster, folder, *commands):
    """The variables of a machine with slurm.conf and the line, but no inventory. `commands` edit the line."""
    plugstack = folder / "plugstack.conf"
    plugstack.write_text(
        re.sub(r"state_dir=\S+", "state_dir=/dev/null/state", (cluster.etc / plugstack.name).read_text())
    )
    for command in commands:
        report(cluster, *command.split(), "--plugstack", plugstack, user="root")
    conf = (cluster.etc / "slurm.conf").read_text()
    (folder / "slurm.conf").write_text(f"{conf}PlugStackConfig={plugstack}\n")
    return {"SLURM_CONF": f"{folder}/slurm.conf"}


def submit(cluster, env, *flags):
    result = cluster.run("sbatch", "--parsable", "--hold", "-o/dev/null", *flags, env=env)
    assert result.returncode == 0, result.stderr
    job = result.stdout.strip()
    return job, cluster.run("squeue", "-h", "-j", job, "-O", "tres-per-node:99").stdout.split()[0]


@pytest.mark.root
@pytest.mark.parametrize("number", range(len(NODES)))
def test_real_jobs_fill_each_gpu_that_can_take_them_and_have_the_size(real, public_path, number):
    """Jobs run side by side until the node is full. `fit` gives the same request."""
    env, node, gpus = login_node(real, public_path, "setup --write"), f"n{number + 1}", NODES[number]
    rng = random.Random(number)
    largest = max(MIB[gpu.type] for gpu in gpus)
    for size in [7168, rng.randint(largest // 8, largest // 2), largest // 2][: 1 if QUICK else None]:
        output = real.work / f"{node}-{size}.out"
        flags = ["-w", node, f"--shard-mem={size}M", "--array=1-16", "-o", output, "--open-mode=append"]
        job, request = submit(real, env, *flags, f"--wrap={SHOW}; exec sleep 600")
        fit = shardguard(real, "fit", f"{size}M", "--node", node, "--flags", env=env).stdout
        gpu_type, shards = parse(request)
        assert parse(fit.strip().removeprefix("--gres=")) == (gpu_type, shards)
        places = [gpu for gpu in gpus if gpu.takes(gpu_type, shards) for _ in range(gpu.shards // shards)]
        assert 0 < len(places) <= 16
        real.run("scontrol", "release", job)
        wait_for(lambda: output.exists() and len(caps(output.read_text())) >= len(places), 90)  # noqa: B023
        real.run("scancel", "--state=PENDING", job)
        real.cancel(job)
        expected = ["none" if gpu.shards == shards else str(int(gpu.gives(shards))) for gpu in places]
        assert sorted(caps(output.read_text())) == sorted(expected)
        assert min(gpu.gives(shards) for gpu in places) >= size and "gives only" not in output.read_text()


def test_without_gres_conf_an_old_slurm_refuses_with_the_remedy_and_a_new_one_knows(real, public_path):
    env = login_node(real, public_path)
    result = real.run("srun", "-wn1", "--shard-mem=7G", "sh", "-c", SHOW, env=env)
    fit = shardguard(real, "fit", "7G", "--node=n1", "--flags", env=env)
    if real.release >= (23, 11):
        assert (caps(result.stdout), fit.stdout) == (["7168"], "--gres=shard:t4:2\n")
    else:
        assert (result.returncode, fit.returncode, fit.stdout) == (1, 1, "")
        assert all("the admin can run `shardguard setup`" in one.stderr for one in (result, fit))
        assert "layout unknown" in shardguard(real, "fit", "7G", "--node=n1", env=env).stdout


def test_before_setup_a_login_node_that_has_gres_conf_knows_each_layout(real, public_path):
    """As after an upgrade from 0.2.0, whose line has only the sizes."""
    env = login_node(real, public_path)
    (public_path / "gres.conf").write_text((real.etc / "gres.conf").read_text())
    for node, shards in (("n1", 2), ("n2", 4), ("n3", 3)):
        job, request = submit(real, env, "-w", node, "--shard-mem=7G", "--wrap=true")
        real.cancel(job)
        assert parse(request) == ("t4", shards)
    gpus = report(real, "fit", "7G", env=env)["gpus"]
    counts = [[gpu["shards_per_gpu"] for gpu in gpus if node in gpu["nodes"]] for node in ("n2", "n3")]
    assert counts == [[2, 8], [5]]
    (public_path / "gres.conf").write_text("Include absent.conf\n")
    result = real.run("sbatch", "--test-only", "-wn1", "--shard-mem=7G", "--wrap=true", env=env)
    assert "absent.conf" not in result.stderr and (result.returncode == 0) == (real.release >= (23, 11))


@pytest.mark.skipif(slurm_release() < (23, 11), reason="an older Slurm takes a job's shards from one GPU")
def test_where_slurm_may_split_a_job_over_gpus_it_still_gets_the_size_on_one(start_cluster):
    conf = {"SelectTypeParameters": "CR_Core,MULTIPLE_SHARING_GRES_PJ"}
    cluster = start_cluster("gpu_memory=16G", slurm_conf=conf)
    first, _ = (cluster.hold("--gres=shard:3") for _ in range(2))
    assert caps(cluster.sbatch(SHOW, "--gres=shard:2")) == ["3584"]  # one shard of each GPU
    script = f"{SHOW}; srun -Q sh -c '{SHOW}'; srun -Q --shard-mem=3G sh -c '{SHOW}'"
    result = cluster.run("sbatch", "--parsable", "-oone.out", "--shard-mem=7G", f"--wrap={script}")
    assert result.returncode == 0, result.stderr
    job = result.stdout.strip()
    wait_for(lambda: "Resources" in cluster.run("squeue", "-h", "-j", job, "-o%r").stdout)
    cluster.cancel(first)
    cluster.wait_until_empty("-j", job)
    assert caps((cluster.work / "one.out").read_text()) == ["7680", "7680", "3584"]
    flags = shardguard(cluster, "fit", "7G", "--flags").stdout.split()
    for own in ([*flags, "-n1"], ["--shard-mem=7G"]):
        assert cluster.srun(*own).env["SHARDGUARD_LIMIT_MB"] == "7680"


@pytest.fixture(scope="module")
def t4(start_module_cluster, public_module_path):
    layouts = [Layout.of([("t4", 4)]), Layout.of([("a100", 8)])]
    return start_module_cluster(gpus=SimulatedGpus(public_module_path, [16384]), layouts=layouts)


KNOWN = "gpu_memory=t4:16G,a100:80G shard_layouts=t4:4,a100:8"
LARGER = "only a larger GPU would do, such as a100: "


@pytest.mark.parametrize(
    ("settings", "flag", "mib", "advice"),
    [
        (KNOWN, "--gres=shard:1", 5000, "ask for --gres=shard:t4:2"),
        (KNOWN, "--shard-mem=3G", 5000, "ask for --shard-mem=7680M"),
        (KNOWN, "--shard-mem=3G --shardguard=procs=2", 9000, "ask for --shard-mem=5632M"),
        (KNOWN, "--shard-mem=3G", 14000, "only a whole GPU would do: --shard-mem=15872M"),
        (KNOWN, "--gres=shard:1", 17408, LARGER + "--gres=shard:a100:2"),
        (KNOWN, "--shard-mem=3G", 17408, LARGER + "--shard-mem=17920M"),
        (KNOWN.split()[0], "--gres=shard:1", 17408, LARGER + "--shard-mem=17920M"),
        (KNOWN.removesuffix(",a100:8"), "--gres=shard:1", 17408, "GPU is too small"),
        (KNOWN, "--gres=shard:1", 90000, "even the whole GPU is too small"),
    ],
)
def test_an_error_advises_in_the_flag_that_was_typed_and_knows_of_a_larger_gpu(
    t4, settings, flag, mib, advice
):
    """The library and the hook each have the words."""
    t4.configure(settings)
    script = f'echo "$SHARDGUARD_PLAN"; {t4.gpus.take_gpu_memory} --block {mib}'
    result = t4.run("srun", "-wn1", *flag.split(), "sh", "-c", script)
    assert said(result.stderr)[1].endswith(advice)
    plan = Plan.decode(result.stdout.splitlines()[0])
    assert remedy((mib << 20) // plan.gpus[0].procs, plan.gpus[0], plan, plan.headroom).endswith(advice)


def test_a_receipt_advises_in_the_flag_that_was_typed(t4):
    t4.configure(KNOWN)
    for flag, advice in (("--shard-mem=11G", "--shard-mem=3584M"), ("--gres=shard:3", "--gres=shard:t4:1")):
        output = t4.sbatch(f"{t4.gpus.take_gpu_memory} --hold 100 </dev/null", "-wn1", flag)
        assert said(output)[-1].endswith(f"1 shard would do ({advice})")


def test_a_job_that_gets_less_since_the_line_overstates_the_card_is_told_even_if_quiet(t4, public_path):
    t4.configure("gpu_memory=t4:32G")
    env = login_node(t4, public_path)

    def told(*flags):
        output = t4.sbatch("srun true", "-wn1", "--shardguard=quiet", "--export=NIL", *flags, env=env)
        return [line for line in said(output) if "--shard-mem" in line]

    assert told("--shard-mem=7G") == [
        "shardguard: --shard-mem asked for 7 GiB, but this GPU gives only 3.5 GiB; "
        "the admin should lower gpu_memory=, or run `shardguard setup`"
    ]
    assert "gives only 16 GiB" in told("--shard-mem=30G")[0]
    assert told("--shard-mem=3G") == told("--gres=shard:1") == []
    assert "has only 16384 MiB. Lower gpu_memory=" in str(report(t4, "setup", "--no-jobs", status=1)["notes"])


@pytest.mark.parametrize(
    ("gres", "lines", "value"),
    [
        ("gpu:a100:3,shard:a100:10", "AutoDetect=nvml", "a100:4+3+3"),
        ("gpu:2,shard:8", "Name=gpu File=/dev/nvidia[0-1]\nName=shard Count=8", "4+4"),
        (
            "gpu:a100:4,shard:2K",
            "NodeName=n[1-9] Name=shard Count=2k File=/dev/nvidia[2-3]",
            "a100:1024+1024+0+0",
        ),
        ("gpu:a100:2,shard:8", "NodeName=n2 AutoDetect=nvml", ""),  # says nothing of n1
        ("gpu:a100:2,shard:8", "Name=shard Count=6 File=/dev/nvidia0", ""),  # not what Slurm lists
        ("gpu:a100:2,shard:8", "Name=shard Count=eight File=/dev/nvidia0", ""),
        ("gpu:a100:1,shard:8", "", "a100:8"),
    ],
)
def test_setup_takes_from_gres_conf_only_what_describes_the_node(gres, lines, value, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))
    (tmp_path / "slurm.conf").write_text("ClusterName=one\n")
    (tmp_path / "gres.conf").write_text(lines)

    def written(*words):
        settings, notes = Settings(["state_dir=/dev/null/state", *words]), []
        nodes = [listing.Node("n1", gres, ["gpu"])]
        return setup_sizes.shard_layouts(Site(None, 5), settings, nodes, notes), bool(notes)

    assert written() == (value, not value)
    # What the admin wrote stays only where nothing better is known.
    assert written("shard_layouts=a100:6+2") == (value or "a100:6+2", False)
