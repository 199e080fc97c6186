"""What job scripts do, and what must then hold. The same table runs on simulated GPUs and on a real one."""

import json
import shlex
from typing import NamedTuple

CAP = 3584  # MiB: one of 4 shards of 16 GiB, less the headroom
LOWER = 1024  # a user's own limit; in a case's text, {lower} is that as a fraction of the GPU
MOST = 5120  # where the probe stops if nothing stops it
STEP = 256


class Case(NamedTuple):
    framework: str
    claim: str
    exports: str = ""  # in the job's shell, after the launch
    before: str = ""  # in Python, before the import
    after: str = ""  # in Python, after it
    limit: int = CAP  # what each process gets, over all of its logical devices
    control: int = MOST  # what the same program gets without shardguard
    says: str = ""  # why the hook cannot cap it
    holds: str = "True"  # an expression that must be true at the end, with and without shardguard

    def command(self, python, probe, memory_mib):
        options = ["--before", self.before, "--after", self.after, "--report", self.holds]
        line = shlex.join([python, str(probe), self.framework, *options])
        line = f"export {self.exports}; exec {line}" if self.exports else f"exec {line}"
        return ["sh", "-c", line.replace("{lower}", f"{LOWER / memory_mib:.6f}")]

    def check(self, capped, control):
        """Takes the finished runs of the command, with shardguard and without."""
        for run, limit in ((capped, self.limit), (control, self.control)):
            (result,) = results(run)
            assert_holds(sum(result["held"]), limit, devices=len(result["held"]))
            assert all(result["errors"]) == (limit < MOST)
            assert result["report"] is True
        complaints = [line for line in capped.stderr.splitlines() if "is not capped" in line]
        assert [self.says in line for line in complaints] == [True] * bool(self.says), capped.stderr


def results(run):
    """What each probe of a finished run printed."""
    assert run.returncode == 0, run.stderr[-4000:]
    return [json.loads(line) for line in run.stdout.splitlines() if line.startswith('{"held"')]


def assert_holds(held, limit, devices=1):
    """Rounding and scratch memory can cost the last step, and CUDA's total is up to 1% below NVML's."""
    if limit < MOST:
        assert 0.99 * limit - STEP * devices <= held <= limit, f"{held} MiB held under a limit of {limit}"
    else:
        assert held == MOST * devices, f"{held} MiB held without a limit"


_FRACTION = "per_process_memory_fraction"
_EXPANDABLE = "torch.cuda.memory_snapshot()[0]['is_expandable']"
_TORCH = [
    Case("torch", "an unchanged program is capped"),
    Case(
        "torch",
        "the cap and the setting both hold when the shell overwrites the variables",
        exports="PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True PYTORCH_ALLOC_CONF=",
        holds=_EXPANDABLE,
    ),
    Case(
        "torch",
        "the cap holds when Python overwrites the variables",
        before="os.environ['PYTORCH_ALLOC_CONF'] = 'max_split_size_mb:512'",
        after="os.environ['PYTORCH_CUDA_ALLOC_CONF'] = 'max_split_size_mb:512'",
    ),
    Case(
        "torch",
        "the cudaMallocAsync backend is capped",
        exports="PYTORCH_CUDA_ALLOC_CONF=backend:cudaMallocAsync",
        holds="torch.cuda.get_allocator_backend() == 'cudaMallocAsync'",
    ),
    Case("torch", "a fraction of 1 does not lift the cap", after=f"torch.cuda.set_{_FRACTION}(1.0)"),
    Case(
        "torch",
        "a lower fraction from the program is honoured",
        after=f"torch.cuda.set_{_FRACTION}({{lower}})",
        limit=LOWER,
        control=LOWER,
    ),
    Case(
        "torch",
        "it escapes without its allocator, and the hook says so",
        exports="PYTORCH_NO_CUDA_MEMORY_CACHING=1",
        limit=MOST,
        says="PYTORCH_NO_CUDA_MEMORY_CACHING",
    ),
]

_JAX = [
    Case("jax", "an unchanged program is capped"),
    Case("jax", "a higher fraction from the shell is lowered", exports="XLA_PYTHON_CLIENT_MEM_FRACTION=.9"),
    Case(
        "jax",
        "the fraction's new name, set after the import, does not send it to the CPU",
        after="os.environ['XLA_CLIENT_MEM_FRACTION'] = '.9'",
    ),
    Case(
        "jax",
        "a lower fraction under the new name is honoured",
        exports="XLA_CLIENT_MEM_FRACTION={lower}",
        limit=LOWER,
        control=LOWER,
    ),
    Case(
        "jax",
        "a lower fraction given by setdefault is honoured",
        before="os.environ.setdefault('XLA_PYTHON_CLIENT_MEM_FRACTION', '{lower}')",
        limit=LOWER,
        control=LOWER,
    ),
    Case(
        "jax",
        "it escapes with the platform allocator, and the hook says so",
        exports="XLA_PYTHON_CLIENT_ALLOCATOR=platform",
        limit=MOST,
        says="XLA_PYTHON_CLIENT_ALLOCATOR=platform",
    ),
]

_GPU = "tensorflow.config.list_physical_devices('GPU')[0]"


def _logical(*limits):
    devices = ", ".join(f"tensorflow.config.LogicalDeviceConfiguration({limit})" for limit in limits)
    return f"tensorflow.config.set_logical_device_configuration({_GPU}, [{devices}])"


_TENSORFLOW = [
    Case("tensorflow", "an unchanged program is capped"),
    Case(
        "tensorflow",
        "set_memory_growth still works",
        before="os.environ.pop('TF_FORCE_GPU_ALLOW_GROWTH', None)",
        after=f"tensorflow.config.experimental.set_memory_growth({_GPU}, True)",
        holds="sys.modules['tensorflow.python.eager.context'].context().config.gpu_options.allow_growth",
    ),
    Case("tensorflow", "a lower limit is honoured", after=_logical(LOWER), limit=LOWER, control=LOWER),
    Case("tensorflow", "logical devices share the cap", after=_logical(6000, 6000)),
    Case(
        "tensorflow",
        "a session's own higher fraction is lowered",
        after="v1 = tensorflow.compat.v1\n"
        "v1.Session(config=v1.ConfigProto(gpu_options={'per_process_gpu_memory_fraction': 0.9}))",
    ),
    Case(
        "tensorflow", "a smaller reserve does not lift the cap", exports="TF_DEVICE_MIN_SYS_MEMORY_IN_MB=99"
    ),
    Case(
        "tensorflow",
        "it escapes with the asynchronous allocator, and the hook says so",
        exports="TF_GPU_ALLOCATOR=cuda_malloc_async",
        limit=MOST,
        says="TF_GPU_ALLOCATOR=cuda_malloc_async",
    ),
]

_POOL = "cupy.get_default_memory_pool()"
_CUPY = [
    Case("cupy", "an unchanged program is capped"),
    Case("cupy", "the cap holds when the shell lifts the limit", exports="CUPY_GPU_MEMORY_LIMIT=0"),
    Case(
        "cupy",
        "the cap holds when the program lifts the limit",
        after=f"cupy.empty(1); {_POOL}.free_all_blocks(); {_POOL}.set_limit(fraction=0.9)",
    ),
    Case(
        "cupy",
        "a pool of the program's own is capped",
        exports="CUPY_GPU_MEMORY_LIMIT=90%",
        after="pool = cupy.cuda.MemoryPool(); cupy.cuda.set_allocator(pool.malloc)",
        holds="cupy.cuda.get_allocator().__self__ is pool",
    ),
    Case(
        "cupy",
        "a lower limit is honoured",
        after=f"{_POOL}.set_limit({LOWER} << 20)",
        limit=LOWER,
        control=LOWER,
    ),
    Case(
        "cupy",
        "it escapes without a pool, and the hook says so",
        after="cupy.cuda.set_allocator(None)",
        limit=MOST,
        says="replaced its memory pool",
    ),
]

CASES = _TORCH + _JAX + _TENSORFLOW + _CUPY
