"""The hook in real frameworks, given a plan directly: Slurm 22.05 cannot put a job's shards on two GPUs."""

import subprocess
import tempfile
from pathlib import Path

import pytest

import shardguard.hook
from shardguard.layers.apply import apply_layers
from shardguard.layers.files import Files
from shardguard.plan import MIB, Gpu, Plan
from shardguard.settings import Settings
from tests.helpers.simgpu import SimulatedGpus
from tests.jobs.frameworks import environments, probe
from tests.jobs.frameworks.cases import CAP, LOWER, MOST, assert_holds, results
from tests.jobs.frameworks.environments import NEW_TORCH, OLD_TORCH, THOROUGH, selected
from tests.jobs.frameworks.jobs import MEMORY, framework_of

PACKAGE = Path(shardguard.__file__).parent
SMALL = 1536  # the cap on the second GPU: one of 8 shards
EVERY_FRAMEWORK = selected("torch", "jax", "tensorflow", "cupy")
SOME_FRAMEWORK = EVERY_FRAMEWORK if THOROUGH else [OLD_TORCH]
INSTALL = f"sys.path.append({str(PACKAGE.parent)!r}); import shardguard.hook; shardguard.hook.install()"


def run(name, *options, layers="env,python", known=True, **variables):
    """Runs the probe with one of 4 shards of the first GPU and one of 8 of the second."""
    with tempfile.TemporaryDirectory() as folder:
        gpus = SimulatedGpus(folder, [MEMORY, MEMORY])
        shares = [
            Gpu(str(card), gpus.uuids[card] * known, MEMORY * MIB * known, shards, 1, 1, 1)
            for card, shards in enumerate((4, 8))
        ]
        plan = Plan("0", 512 * MIB, False, shares)
        env = {**gpus.env(), "CUDA_VISIBLE_DEVICES": "0,1", "SHARDGUARD_PLAN": plan.encode()}
        if layers:
            apply_layers(env, plan, Settings([f"layers={layers}"]).layers, Files(str(PACKAGE)))
        command = [environments.python(name), probe.__file__, framework_of(name), *options]
        return subprocess.run(command, env={**env, **variables}, capture_output=True, text=True, timeout=300)


def assert_each_holds(run, limits):
    (result,) = results(run)
    assert len(result["held"]) == len(limits)
    for held, limit in zip(result["held"], limits):
        assert_holds(held, limit)


@pytest.mark.parametrize(
    ("name", "known"),
    [pytest.param(name, True, id=f"{name} by UUID") for name in EVERY_FRAMEWORK]
    + [pytest.param(name, False, id=f"{name} by index, sizes unknown") for name in SOME_FRAMEWORK],
)
def test_each_gpu_has_its_own_cap_in_any_order(ahead, name, known):
    swapped = ahead(lambda name, known: run(name, known=known, CUDA_VISIBLE_DEVICES="1,0"))
    assert_each_holds(swapped, [SMALL, SMALL if name == "jax" else CAP])  # JAX has one fraction for all


NARROWING = {
    "jax": "jax.config.update('jax_cuda_visible_devices', '0')",
    "tensorflow": "c = tensorflow.config; c.set_visible_devices(c.list_physical_devices('GPU')[0], 'GPU')",
}


@pytest.mark.parametrize("name", NARROWING)
def test_a_program_that_picks_the_larger_share_gets_it(ahead, name):
    assert_each_holds(ahead(lambda name: run(name, "--after", NARROWING[name])), [CAP])


def test_a_tensorflow_server_is_capped():
    server = "tensorflow.distribute.Server({'local': ['127.0.0.1:0']}, protocol='grpc', start=False)"
    assert_each_holds(run("tensorflow", "--after", server, "--device", "1"), [SMALL])


@pytest.mark.parametrize("name", selected("torch"))
def test_pytorch_has_a_context_only_where_the_program_works(ahead, name):
    contexts = "[torch._C._cuda_hasPrimaryContext(device) for device in (0, 1)]"
    after = f"torch.cuda.get_device_name(); asking = {contexts}, torch.cuda.current_device()"
    report = f"asking, {contexts}"
    (result,) = results(ahead(lambda name: run(name, "--after", after, "--device", "0", "--report", report)))
    assert (result["held"], result["report"]) == ([CAP], [[[False, False], 0], [True, False]])


@pytest.mark.parametrize("visible", ["0", "0,1"])
@pytest.mark.parametrize(("threads", "kept"), [(0, False), (1, True)])
def test_old_pytorchs_context_is_kept_if_another_thread_could_be_using_it(ahead, threads, kept, visible):
    def work(threads, kept, visible):
        start = "threading.Thread(target=threading.Event().wait, daemon=True).start(); " * threads
        after = f"import threading; {start}torch.cuda.init(); kept = torch._C._cuda_hasPrimaryContext(0)"
        options = "--after", after, "--report", "kept", "--device", "0"
        return run(OLD_TORCH, *options, CUDA_VISIBLE_DEVICES=visible)

    (result,) = results(ahead(work))
    assert (result["held"], result["report"]) == ([CAP], kept)


def test_one_worker_for_each_gpu_divides_nothing():
    assert_each_holds(run(OLD_TORCH, LOCAL_WORLD_SIZE="2", TORCHELASTIC_RUN_ID="none"), [CAP, SMALL])


@pytest.mark.parametrize("name", SOME_FRAMEWORK)
def test_install_caps_a_framework_that_is_already_imported(ahead, name):
    late = ahead(lambda name: run(name, "--after", INSTALL, "--device", "1", layers=None))
    assert_each_holds(late, [SMALL])


@pytest.mark.parametrize("name", EVERY_FRAMEWORK)
def test_install_after_cuda_has_started_caps_what_it_can_and_names_the_rest(ahead, name):
    def work(name):
        use = f"import __main__; __main__.FRAMEWORKS[{framework_of(name)!r}]().allocate(1, 1024)"
        return run(name, "--after", f"{use}; {INSTALL}", "--device", "1", layers=None)

    late = ahead(work)
    too_late = name in ("jax", "tensorflow")
    assert_each_holds(late, [MOST if too_late else SMALL])
    assert late.stderr.count("is not capped: it had started before shardguard") == too_late


def test_install_keeps_a_lower_fraction_that_pytorch_already_has():
    after = f"torch.cuda.set_per_process_memory_fraction({LOWER / MEMORY}); {INSTALL}"
    assert_each_holds(run(NEW_TORCH, "--after", after, layers=None), [LOWER, SMALL])


def test_a_damaged_plan_gives_one_line_and_the_program_runs():
    damaged = run(OLD_TORCH, layers="python", SHARDGUARD_PLAN="gpu=0,,x")
    assert_each_holds(damaged, [MOST, MOST])
    assert damaged.stderr == "shardguard: PyTorch is not capped: ValueError: 'x' is not a count\n"
