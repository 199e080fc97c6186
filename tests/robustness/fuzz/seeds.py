"""Well-formed inputs for each fuzzer to start from."""

from shardguard.state import records
from shardguard.state.account import NOTE, Account
from tests.helpers import cases
from tests.helpers.cache import cache_dir
from tests.unit.test_inventory import AUTODETECTED, STORED
from tests.unit.test_usage import REAL, TWO_NODES, line, step

VARIABLES = (
    *(
        "PYTORCH_ALLOC_CONF",
        "PYTORCH_CUDA_ALLOC_CONF",
        "XLA_PYTHON_CLIENT_MEM_FRACTION",
        "XLA_CLIENT_MEM_FRACTION",
    ),
    *("CUPY_GPU_MEMORY_LIMIT", "JULIA_CUDA_HARD_MEMORY_LIMIT", "FLAGS_gpu_memory_limit_mb", "PYTHONPATH"),
    *("LD_PRELOAD", "SHARDGUARD_WROTE", "SHARDGUARD_WAS_PYTORCH_ALLOC_CONF", "SHARDGUARD"),
)
STEP_VARIABLES = (
    *("SLURM_SHARDS_ON_NODE", "SLURM_STEP_GPUS", "SLURM_JOB_GPUS", "SLURM_GPUS_ON_NODE"),
    *("CUDA_VISIBLE_DEVICES", "SLURMD_TRES_BIND"),
)
REST = "\0a:1\0.5\0.1\x0012.5%\x001.5GiB\x00100\0/a:/b\0x.so y.so\0"
REST += "PYTHONPATH=/a PYTORCH_ALLOC_CONF=a:1 X\0b:2\0procs=2"
RECORD = """JobId=7 JobName=train
   UserId=ada(1000) GroupId=ada(1000)
   Priority=1 Nice=0 Account=physics QOS=normal
   Partition=gpu AllocNode:Sid=login:42
     Nodes=n1 CPU_IDs=0 Mem=0 GRES=shard:a100:1(1/4,0/4)
"""
WORDS = (
    "mode=report layers=env,driver headroom=1.5GiB gpu_memory=a100:80G,t4:16G shards_per_gpu=4 timeout=0.5"
)

ACCOUNT = Account(job=7, node="n1", gpus=1, shards=3, total=4, memory=1 << 34, used="yes", peak=1 << 30)

SEEDS = {
    "settings": [*WORDS.split(), WORDS, "state_dir=/run/x", "quiet=yes", "exempt_users=a,b", "procs=3"],
    "c_readers": [WORDS, "on_error=fail", "state_dir=/run/x", "procs=3", "off"],
    "option_values": ["off", "on,quiet", "procs=65535,layers=env+python+driver+view", "grow=1.5GiB"],
    "job_record": [records.EXAMPLE, records.EXAMPLE.replace("1(1/4,0/4)", "3(IDX:0-1)")],
    "task_message": ["SLURM_SHARDS_ON_NODE=1\0SLURM_STEP_GPUS=0\0SHARDGUARD=procs=2\0PYTHONPATH=."],
    "receipt": ["\1" * 64, "".join(f"{word:c}".ljust(8, "\0") for word in (1, 100, 4, 1, 1, 20, 10, 1))],
    "carrying": [
        "LD_PRELOAD=/p/libshardguard.so:a.so b.so\0PYTHONPATH=/x::/p/shardguard/hook/site/\0A=1\0",
        "PYTHONPATH=\0LD_PRELOAD=/old/libshardguard.so:\0SHARDGUARD_WROTE=LD_PRELOAD=x PYTHONPATH=/y\0",
        "SHARDGUARD_PLAN=\0SHARDGUARD_FRACTION=0.5\0LD_TRACE_LOADED_OBJECTS=1\0",
    ],
    "note": [
        NOTE + "; ".join([ACCOUNT.encode(), ACCOUNT.changed(node="n2", refused=True, need=1 << 33).encode()])
    ],
    "slurm_strings": [
        *{sample["gres_detail_str"][0] for sample in cases.load("gres")["samples"]},
        *(case["gres"] for case in cases.load("node_gres")["cases"]),
        *(AUTODETECTED, RECORD, "-D -N n1 -Z --conf Gres=gpu:1"),
    ],
    "stored": [STORED.decode(), "step=0 headroom=512 procs=auto gpu=0,GPU-8f,17179869184,4,2,1,1"],
    "environment": [case["value"] + REST for case in cases.load("alloc_conf")["cases"]],
    "accounting": [
        REAL,
        (line(**TWO_NODES, JobName="<script>") + step(2000) + step(900, **TWO_NODES, NTasks=4)).replace(
            "\0", "|"
        ),
        '{"status": "success", "data": {"result": [{"metric": {"gpu": "0"}, "value": [1, "1"]}]}}',
        "gpu=1\n0, GPU-a, 40960, 620\n1, GPU-b, 16384, 400\n",
    ],
    "step_variables": ["5\x000,2\x000,2\x002\x000,1\0gres/shard:per_task:2", "1\x002\0\x001\0GPU-8f\0"],
}


def folder(name):
    """The fuzzer's corpus, which grows from one run to the next."""
    corpus = cache_dir(f"fuzz-{name}")
    for number, seed in enumerate(SEEDS[name]):
        (corpus / f"seed-{number}").write_text(seed)
    return str(corpus)
