"""One virtual environment per framework, made on demand and kept in the tests' cache.

    subprocess.run([environments.python("torch-2.8"), "train.py"], env=gpus.env())     # as any user

The frameworks are the real CUDA builds. NVIDIA's libraries, several GB that only run kernels, are left
out, and `tests.helpers.simgpu.stand_ins` takes their place. The driver comes with the `SimulatedGpus`.

`python -m tests.jobs.frameworks.environments [NAME...]` makes environments ahead of the tests.
"""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from tests.helpers.cache import cache_dir
from tests.helpers.simgpu import SimulatedGpus, stand_ins

SYSTEM_PYTHON = "/usr/bin/python3"  # job users cannot read an interpreter in someone's home


class Recipe(NamedTuple):
    alone: str  # installed without their dependencies, which would bring NVIDIA's libraries
    whole: str
    imports: str  # run once by the owner: job users cannot write the byte code themselves
    opens: str = ""  # NVIDIA's libraries that it loads by name
    base: str = ""  # an environment whose packages this one has too, without a second copy


def _torch(version):
    return Recipe(
        f"torch=={version}",
        "filelock fsspec jinja2 networkx numpy sympy typing-extensions",
        "torch, torch.distributed.run",
    )


RECIPES = {
    "torch-2.4": _torch("2.4.1"),
    "torch-2.8": _torch("2.8.0"),
    "torch-2.9": _torch("2.9.1"),
    "torch-2.10": _torch("2.10.0"),
    "torch-2.14": _torch("2.14.1"),
    "jax": Recipe(
        "",
        "jax==0.10.2 jax-cuda13-plugin==0.10.2",
        "jax.numpy",
        "libcudart.so.13 libcublas.so.13 libcufft.so.12 libcusolver.so.12",
    ),
    "tensorflow": Recipe(
        "",
        "tensorflow==2.21.0",
        "tensorflow",
        "libcudart.so.12 libcublas.so.12 libcublasLt.so.12 libcudnn.so.9 libcufft.so.11 libcusolver.so.11"
        " libcusparse.so.12",
    ),
    "cupy": Recipe("", "cupy-cuda12x==12.3.0 numpy<2", "cupy"),
    "cuda-bindings": Recipe("", "cuda-bindings==13.5.1", "cuda.bindings.driver"),
}
OLD_TORCH, NEW_TORCH = "torch-2.8", "torch-2.14"
# What people use with PyTorch. `selected` leaves these out: they are no frameworks of their own.
ADD_ONS = {
    "tools": Recipe(
        "accelerate==1.16.0",
        "transformers==5.25.1 psutil joblib nvidia-ml-py",
        "accelerate, joblib, pynvml, transformers.models.llama.modeling_llama",
        base=NEW_TORCH,
    ),
    "more-tools": Recipe(
        "lightning==2.6.6 torchmetrics",
        "lightning-utilities ipykernel==7.4.0 distributed gguf pyinstaller uv",
        "distributed, gguf, ipykernel.kernelapp, jupyter_client, lightning",
        base="tools",
    ),
    "vllm": Recipe(
        "vllm==0.35.0 xgrammar==0.2.9",
        "aiohttp cachetools cbor2 cloudpickle einops msgspec openai pillow py-cpuinfo pybase64 pydantic"
        " pyzmq requests setuptools uvloop prometheus-client fastapi sentencepiece tiktoken blake3 jsonschema"
        " oss-harmony partial-json-parser llguidance apache-tvm-ffi==0.1.11",
        "vllm.v1.worker.utils",
        "libcudart.so.13",
        base="tools",
    ),
}
_ALL = {**RECIPES, **ADD_ONS}
_ALWAYS = (OLD_TORCH, NEW_TORCH, "jax", "tensorflow", "cuda-bindings")
THOROUGH = os.environ.get("SHARDGUARD_TEST_FRAMEWORKS") == "all"


def selected(*prefixes):
    """The names to parametrise over: all of them under SHARDGUARD_TEST_FRAMEWORKS=all."""
    names = RECIPES if THOROUGH else _ALWAYS
    return [name for name in names if name.startswith(prefixes or "")]


def _site_packages(venv):
    return next(venv.glob("lib/python*/site-packages"))


def _inherited(venv, recipe):
    if not recipe.base:
        return []
    base = venv.with_name(recipe.base)
    return [_site_packages(base), *_inherited(base, _ALL[recipe.base])]


def _install(venv, recipe):
    shutil.rmtree(venv, ignore_errors=True)
    subprocess.run([SYSTEM_PYTHON, "-m", "venv", "--without-pip", venv], check=True, umask=0o022)
    if recipe.base:  # Python reads .pth files by name, so an environment's own simulated_cuda.pth comes first
        packages = _site_packages(venv)
        theirs = os.path.relpath(_site_packages(venv.with_name(recipe.base)), venv)
        line = f"import os, site, sys; site.addsitedir(os.path.join(sys.prefix, {theirs!r}))\n"
        (packages / "with_base.pth").write_text(line)
        (packages / "with_base.pth").chmod(0o644)
    pip = [sys.executable, "-m", "pip", "--python", venv / "bin/python", "install", "--quiet"]
    pip += ["--no-compile", "--no-cache-dir", "--no-warn-conflicts"]
    subprocess.run([*pip, *recipe.whole.split()], check=True, umask=0o022)
    if recipe.alone:
        subprocess.run([*pip, "--no-deps", *recipe.alone.split()], check=True, umask=0o022)


def _simulate(venv, recipe):
    if recipe.opens or not recipe.base:  # otherwise it has no CUDA code, and its base's stand-ins serve
        stand_ins.install(_site_packages(venv), recipe.opens.split(), _inherited(venv, recipe))
    with tempfile.TemporaryDirectory() as folder:
        command = [venv / "bin/python", "-c", f"import {recipe.imports}"]
        subprocess.run(command, env=SimulatedGpus(folder).env(), cwd=folder, check=True, umask=0o022)


def _once(stamp, inputs, make):
    """Runs `make` unless it has run to its end with these inputs."""
    digest = hashlib.sha256(repr(inputs).encode()).hexdigest()
    if not stamp.exists() or stamp.read_text() != digest:
        stamp.unlink(missing_ok=True)
        make()
        stamp.write_text(digest)


def python(name):
    """The path of an interpreter that has this framework."""
    recipe, venv = _ALL[name], cache_dir("frameworks") / name
    if recipe.base:
        python(recipe.base)
    with open(venv.with_name(name + ".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        _once(venv / "installed", (recipe.alone, recipe.whole), lambda: _install(venv, recipe))
        simulator = [path.read_bytes() for path in stand_ins.INPUTS]
        _once(venv / "simulated", (recipe, simulator), lambda: _simulate(venv, recipe))
    return str(venv / "bin/python")


if __name__ == "__main__":
    with ThreadPoolExecutor(3) as pool:
        print(*pool.map(python, sys.argv[1:] or selected()), sep="\n")
