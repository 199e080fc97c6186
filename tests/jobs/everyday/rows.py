"""Everyday batch scripts, and what must become of each on one shard. docs/testing.md sums them up.

The budget is about 4096 MiB. The scripts run in a copy of programs/, on a simulated card or a real one.
"""

from typing import NamedTuple

from tests.jobs.everyday.outcomes import FITS, HELD, SIZES_ITSELF, Outcome
from tests.jobs.frameworks.environments import NEW_TORCH, OLD_TORCH


class Row(NamedTuple):
    job: str  # as the docs name it
    outcome: Outcome
    script: str
    python: str = NEW_TORCH  # one of tests.jobs.frameworks.environments
    needs: str = ""  # the modules and programs that it uses besides, which a real node may lack
    processes: int = 1  # those that each print a result
    shows: str = ""  # a pattern that the job's output has, and its control's has not
    quick: bool = False  # CI runs it
    four_shards: bool = False  # its figures are those of a card with four


def times(count, command):
    return f"for i in $(seq {count}); do {command} --together {count} & done; wait"


GREEDY = "python take.py torch 6000"
FOUR = times(4, "python take.py torch 3000")
OWN_PATH = "export PYTHONPATH=.\n"
OWN_PRELOAD = "export LD_PRELOAD=libm.so.6\n"
OWN_SETTING = "export PYTORCH_CUDA_ALLOC_CONF=max_split_size_mb:512\n"
MODULE = "mkdir module; touch module/sitecustomize.py; export PYTHONPATH=$PWD/module:$PYTHONPATH\n"
TORCHRUN = (  # through a file, since PyTorch's TCP store listens on every address
    "env TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 python -m torch.distributed.run --local-addr=127.0.0.1"
    " --rdzv-backend=c10d --rdzv-conf=store_type=file --rdzv-endpoint=rendezvous"
)
IN_SRC = "mkdir src; mv take.py probe.py src\n"
DEFAULT_PATH = IN_SRC + "export PYTHONPATH=${PYTHONPATH:-src}\npython -m take cuda 2000"
JAX_WORKERS = "export XLA_PYTHON_CLIENT_PREALLOCATE=true XLA_PYTHON_CLIENT_MEM_FRACTION=0.45\n"
LLAMA = "python write_gguf.py model.gguf\nllama-completion -m model.gguf -p hi -n 1 -no-cnv --no-warmup"
LLAMA_DONE = " && echo 'done: one token'"
SMI_TOTAL = "nvidia-smi -i $CUDA_VISIBLE_DEVICES --query-gpu=memory.total --format=csv,noheader,nounits"
OFFLOADED = "weights on 0 and cpu"


def alone(name, python, framework, quick=False):
    """A program that takes too much, and one that fits."""
    return [
        Row(f"{name} takes 6000 MiB", HELD, f"python take.py {framework} 6000", python, quick=quick),
        Row(f"{name} takes 2400 MiB", FITS, f"python take.py {framework} 2400", python, quick=quick),
    ]


def contained(option, quick=False):
    start = f"apptainer exec {option}".strip()
    inside = f'{start} "$IMAGE" python take.py'
    both = f"python take.py cuda 2400 --together 2 & {inside} cuda 2400 --together 2; wait"
    common = {"needs": "apptainer", "quick": quick}
    return [
        Row(f"`{start}`: PyTorch 2.14 takes 6000 MiB", HELD, f"{inside} torch 6000", needs="apptainer"),
        Row(f"`{start}`: PyTorch 2.8 takes 2400 MiB", FITS, f"{inside} torch 2400", OLD_TORCH, "apptainer"),
        Row(f"`{start}`: 2400 MiB inside and 2400 outside", HELD, both, processes=2, **common),
    ]


TRAINING = Row("Five training steps with Adam", FITS, "python train.py")
ONE_PROGRAM = [
    *alone("PyTorch 2.8", OLD_TORCH, "torch"),
    *alone("PyTorch 2.14", NEW_TORCH, "torch", quick=True),
    Row("JAX takes 6000 MiB", HELD, "python take.py jax 6000", "jax"),
    Row("TensorFlow takes 6000 MiB", HELD, "python take.py tensorflow 6000", "tensorflow"),
    *alone("CuPy", "cupy", "cupy"),
    TRAINING,
]

SEVERAL_PROCESSES = [
    Row("Four PyTorch programs of 3000 MiB, started with `&`", HELD, FOUR, processes=4, quick=True),
    Row("Three of 400 MiB", FITS, times(3, "python take.py torch 400"), processes=3),
    Row(
        "Three `srun --overlap` steps of 3000 MiB",
        HELD,
        times(3, "srun --overlap python take.py cuda 3000"),
        processes=3,
        quick=True,
    ),
    Row("Three joblib workers of 3000 MiB", HELD, "python workers.py joblib 3000", "tools", "joblib", 3),
    Row("Three joblib workers of 400 MiB", FITS, "python workers.py joblib 400", "tools", "joblib", 3),
    Row(
        "Three Dask workers of 3000 MiB", HELD, "python workers.py dask 3000", "more-tools", "distributed", 3
    ),
    Row("Three Jupyter kernels of 3000 MiB", HELD, "python notebooks.py 3000", "more-tools", "ipykernel", 3),
    Row("Three Jupyter kernels of 400 MiB", FITS, "python notebooks.py 400", "more-tools", "ipykernel", 3),
    Row(
        "Three `torchrun` workers of 2000 MiB",
        HELD,
        f"{TORCHRUN} --nproc-per-node=3 take.py torch 2000 --together 3",
        processes=3,
    ),
    Row(
        "Twelve programs of 200 MiB, each with its context",
        HELD,
        times(12, "python take.py cuda 200"),
        processes=12,
        quick=True,
    ),
]

SIZED_BY_THE_CARD = [
    Row(
        "`nvidia-smi` and pynvml give the budget; `totalGlobalMem` and `cudaMemGetInfo`, 900 MiB less",
        FITS,
        f"echo total: $({SMI_TOTAL}) MiB\npython card.py",
        "tools",
        "pynvml",
        shows=r"(?:total: {budget} MiB.*\n){2}(?:total: {visible} MiB.*\n){2}",
        quick=True,
    ),
    Row("JAX preallocates, and uses 2400 MiB", SIZES_ITSELF, "python take.py jax 2400", "jax", quick=True),
    Row(
        "TensorFlow preallocates, and uses 2400 MiB",
        SIZES_ITSELF,
        "python take.py tensorflow 2400",
        "tensorflow",
    ),
    Row(
        "A pool of 80% of NVML's total",
        SIZES_ITSELF,
        "python pool.py nvml 0.8",
        "tools",
        "pynvml",
        quick=True,
    ),
    Row(
        "A pool of 80% of `nvidia-smi`'s total",
        SIZES_ITSELF,
        f"python take.py cuda $(($({SMI_TOTAL}) * 8 / 10))",
        quick=True,
    ),
    Row("A pool of 90% of the free memory", SIZES_ITSELF, "python pool.py free 0.9"),
    Row("A pool of 90% of the total", SIZES_ITSELF, "python pool.py total 0.9"),
    Row(
        'transformers loads a 5 GiB Llama with `device_map="auto"`',
        SIZES_ITSELF,
        "python load_model.py",
        "tools",
        "transformers accelerate",
        shows=OFFLOADED,
        quick=True,
    ),
    Row("Lightning's batch size finder", SIZES_ITSELF, "python tune.py", "more-tools", "lightning"),
    Row(
        "llama.cpp loads a 5 GiB Llama",
        SIZES_ITSELF,
        LLAMA + LLAMA_DONE,
        "more-tools",
        "gguf llama-completion",
        shows=r"offloaded ([1-9]|[1-3]\d)/41 layers",
    ),
    Row(
        "The same with `-ngl 99`", HELD, f"{LLAMA} -ngl 99{LLAMA_DONE}", "more-tools", "gguf llama-completion"
    ),
    Row(
        "vLLM's start-up check, at its default of 0.92", SIZES_ITSELF, "python vllm_start.py", "vllm", "vllm"
    ),
]

LATE_LIBRARIES = [
    Row(
        '`device_map="sequential"` fills the free memory, and then cuBLAS starts',
        SIZES_ITSELF,
        "python load_model.py sequential",
        "tools",
        "transformers accelerate",
        shows=OFFLOADED,
    ),
    Row(
        "JAX grows to its cap, and then cuBLAS, cuSOLVER and cuFFT start",
        FITS,
        "python late_libraries.py",
        "jax",
        quick=True,
    ),
    Row("The same under `python -E`", FITS, "python -E late_libraries.py", "jax"),
]

OWN_FRACTIONS = [
    Row(
        "`set_per_process_memory_fraction(0.25)` gives all that the context leaves of the budget",
        SIZES_ITSELF,
        "python own_fraction.py 0.25",
        shows="done: 3552 MiB",
        four_shards=True,
    ),
    Row(
        "`set_per_process_memory_fraction(0.125)` gives 2048 MiB",
        FITS,
        "python own_fraction.py 0.125 | grep 'done: 2048 MiB'",
        four_shards=True,
    ),
    Row(
        "Two JAX workers preallocate 0.45 each",
        SIZES_ITSELF,
        JAX_WORKERS + times(2, "python take.py jax 1200"),
        "jax",
        processes=2,
    ),
    Row(
        "The same under `python -E`",
        SIZES_ITSELF,
        JAX_WORKERS + times(2, "python -E take.py jax 1200"),
        "jax",
        processes=2,
    ),
]

PYTHONPATH_REPLACED = [
    Row(
        "`export PYTHONPATH=.`, and PyTorch 2.8 takes 6000 MiB",
        HELD,
        OWN_PATH + GREEDY,
        OLD_TORCH,
        quick=True,
    ),
    Row(
        "The same with PyTorch 2.14 and its own `PYTORCH_CUDA_ALLOC_CONF`",
        HELD,
        OWN_PATH + OWN_SETTING + GREEDY,
    ),
    Row("The same with TensorFlow", HELD, OWN_PATH + "python take.py tensorflow 6000", "tensorflow"),
    Row(
        "`export PYTHONPATH=.`, and four programs of 3000 MiB", HELD, OWN_PATH + FOUR, OLD_TORCH, processes=4
    ),
    Row("`export PYTHONPATH=.`, and PyTorch takes 2400 MiB", FITS, OWN_PATH + "python take.py torch 2400"),
    Row(
        "`export PYTHONPATH=.`, and JAX preallocates",
        SIZES_ITSELF,
        OWN_PATH + "python take.py jax 2400",
        "jax",
    ),
    Row(
        '`export PYTHONPATH=.`, and `device_map="auto"`',
        SIZES_ITSELF,
        OWN_PATH + "python load_model.py",
        "tools",
        "transformers accelerate",
        shows=OFFLOADED,
    ),
    Row(
        "A module puts its own `sitecustomize` first; PyTorch 2.8 takes 6000 MiB",
        HELD,
        MODULE + GREEDY,
        OLD_TORCH,
    ),
    Row("`python -E`; PyTorch 2.8 takes 6000 MiB", HELD, "python -E take.py torch 6000", OLD_TORCH),
    Row(
        "A program frozen by PyInstaller takes 6000 MiB",
        HELD,
        "python -m PyInstaller --log-level=ERROR --exclude-module={torch,jax,tensorflow,cupy,numpy} take.py\n"
        "dist/take/take cuda 6000",
        "more-tools",
        "PyInstaller",
    ),
    Row("`export PYTHONPATH=${PYTHONPATH:-src}`", FITS, DEFAULT_PATH, quick=True),
    Row(
        "`PYTHONPATH ?= src` in a Makefile",
        FITS,
        IN_SRC + r"printf 'export PYTHONPATH ?= src\nall:\n\tpython -m take cuda 2000\n' >Makefile; make",
        needs="make",
    ),
    Row(
        "`uv run --env-file`",
        FITS,
        IN_SRC
        + "echo PYTHONPATH=src >.env\npython -m uv run --offline --env-file .env python -m take cuda 2000",
        "more-tools",
        "uv",
    ),
]

LD_PRELOAD_REPLACED = [
    Row("PyTorch 2.8 takes 6000 MiB", HELD, OWN_PRELOAD + GREEDY, OLD_TORCH),
    Row("PyTorch 2.14 takes 6000 MiB", HELD, OWN_PRELOAD + GREEDY, quick=True),
    Row("JAX takes 6000 MiB", HELD, OWN_PRELOAD + "python take.py jax 6000", "jax"),
    Row(
        "TensorFlow takes 6000 MiB",
        HELD,
        OWN_PRELOAD + "python take.py tensorflow 6000",
        "tensorflow",
    ),
    Row("CuPy takes 6000 MiB", HELD, OWN_PRELOAD + "python take.py cupy 6000", "cupy"),
    Row("PyTorch takes 2400 MiB", FITS, OWN_PRELOAD + "python take.py torch 2400"),
    Row(
        '`device_map="auto"`',
        SIZES_ITSELF,
        OWN_PRELOAD + "python load_model.py",
        "tools",
        "transformers accelerate",
        shows=OFFLOADED,
    ),
    Row("Four PyTorch programs of 3000 MiB", HELD, OWN_PRELOAD + FOUR, processes=4),
    Row("A CUDA program with no framework takes 6000 MiB", HELD, OWN_PRELOAD + "python take.py cuda 6000"),
    Row(
        "`PYTHONPATH` is replaced too, and PyTorch 2.14 takes 6000 MiB",
        HELD,
        OWN_PRELOAD + OWN_PATH + GREEDY,
    ),
]

GROUPS = {
    "One program": ONE_PROGRAM,
    "Several processes": SEVERAL_PROCESSES,
    "Sized by the card": SIZED_BY_THE_CARD,
    "Libraries that load late": LATE_LIBRARIES,
    "A program's own fraction": OWN_FRACTIONS,
    "`PYTHONPATH`": PYTHONPATH_REPLACED,
    "`LD_PRELOAD` replaced": LD_PRELOAD_REPLACED,
    "Apptainer": [*contained(""), *contained("--cleanenv"), *contained("--containall", quick=True)],
}
ROWS = {f"{group}: {row.job}".replace("`", ""): row for group, rows in GROUPS.items() for row in rows}
