"""Work that fits one shard, as people write it: `work.py NAME`. A wrong result is an error."""

import math
import os
import sys
import time

MIB = 1 << 20
LINGER = 0.5  # seconds, for the memory to be read from outside


def train(model, loss_of, steps=6):
    import torch

    optimiser, losses = torch.optim.AdamW(model.parameters(), 1e-4), []
    for _ in range(steps):
        optimiser.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = loss_of(model)
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return falling(losses)


def falling(losses):
    assert all(map(math.isfinite, losses)) and losses[-1] < losses[0], f"the loss did not fall: {losses}"
    return f"the loss went from {losses[0]:.4f} to {losses[-1]:.4f}"


def resnet():
    import torch
    import torchvision

    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    images, labels = torch.randn(32, 3, 224, 224).pin_memory(), torch.zeros(32, dtype=torch.long).cuda()
    network = torchvision.models.resnet50().cuda()
    return train(network, lambda model: torch.nn.functional.cross_entropy(model(images.cuda()), labels))


def compiled():
    import torch
    from torch import nn
    from torch._dynamo.utils import counters

    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(2048, 8192), nn.GELU(), nn.Linear(8192, 2048)).cuda()
    batch = torch.randn(4096, 2048, device="cuda")
    graphed = torch.compile(network, mode="reduce-overhead")
    result = train(graphed, lambda model: model(batch).float().square().mean())
    assert not counters["inductor"]["cudagraph_skips"], "it did without CUDA graphs"
    return result


def lora():
    import peft
    import torch
    import transformers

    torch.manual_seed(0)
    # Dropout would hide the little that a few steps gain.
    config = transformers.GPT2Config(resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
    adapters = peft.LoraConfig(target_modules=["c_attn"], lora_alpha=64, fan_in_fan_out=True)
    network = peft.get_peft_model(transformers.GPT2LMHeadModel(config).cuda(), adapters)
    tokens = torch.randint(50000, (2, 256), device="cuda")
    result = train(network, lambda model: model(tokens, labels=tokens).loss)
    text = network.generate(input_ids=tokens[:, :8], min_new_tokens=8, max_new_tokens=8, do_sample=False)
    assert text.shape == (2, 16), text.shape
    return result


def flax():
    """JAX's pool has grown by the time that cuSOLVER and cuFFT start."""
    import jax
    import jax.numpy as np
    import optax
    from flax import linen

    assert jax.default_backend() == "gpu", "JAX fell back to the CPU"
    layers = [linen.Conv(64, (3, 3)), linen.relu, linen.Conv(64, (3, 3)), linen.relu, linen.Dense(8)]
    model, images, adam = linen.Sequential(layers), np.ones((64, 128, 128, 3)), optax.adam(1e-4)

    @jax.jit
    def step(weights, state):
        loss, slope = jax.value_and_grad(lambda tried: np.square(model.apply(tried, images)).mean())(weights)
        change, state = adam.update(slope, state)
        return optax.apply_updates(weights, change), state, loss

    weights, losses = model.init(jax.random.key(0), images), []
    state = adam.init(weights)
    for _ in range(4):
        weights, state, loss = step(weights, state)
        losses.append(float(loss))
    assert abs(float(np.linalg.svd(np.eye(64))[1].sum()) - 64) < 0.1
    assert abs(float(np.fft.fft(np.ones(999))[0].real) - 999) < 0.1
    return falling(losses)


def nccl():
    import torch
    from torch import distributed

    os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    distributed.init_process_group("nccl", store=distributed.HashStore(), rank=0, world_size=1)
    network = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4096, 4096).cuda())
    batch = torch.randn(64, 4096, device="cuda")
    result = train(network, lambda model: model(batch).float().square().mean())
    distributed.destroy_process_group()
    return result


def _add_up(tensors, sums):
    sums.put(tensors.get().sum().item())
    time.sleep(LINGER)


def ipc():
    """The tensor would not fit if both processes paid for it."""
    import torch

    spawning = torch.multiprocessing.get_context("spawn")
    tensors, sums = spawning.Queue(), spawning.Queue()
    child = spawning.Process(target=_add_up, args=(tensors, sums), daemon=True)
    child.start()
    ones = torch.ones(512 * MIB, device="cuda")
    tensors.put(ones)
    total = sums.get(timeout=90)
    child.join()
    assert math.isclose(total, len(ones), rel_tol=1e-3), total
    return "another process read 2 GiB"


def late_libraries():
    """Takes what CUDA calls free. Only then do cuBLAS, cuDNN, cuFFT and cuSOLVER start."""
    import torch

    ones = torch.ones(256, 256, device="cuda")
    size = min(torch.cuda.mem_get_info()[0] - 64 * MIB, 3200 * MIB)  # a control sees the whole card
    held = torch.empty(size, dtype=torch.uint8, device="cuda")
    found = [
        (ones @ ones)[0, 0],
        torch.conv2d(ones[None, None], ones[None, None, :16, :16].contiguous())[0, 0, 0, 0],
        torch.fft.fft(ones)[0, 0].real,
        torch.linalg.svdvals(ones)[0],
    ]
    assert all(abs(value.item() - 256) < 1 for value in found), found
    time.sleep(LINGER)
    return f"they started beside {len(held) // MIB} MiB"


def profiler():
    import torch

    ones = torch.ones(512, 512, device="cuda")
    with torch.profiler.profile() as profile:
        (ones @ ones).sum().item()
    kernels = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    assert kernels, "the profile has no kernel"
    return f"{len(kernels)} events on the GPU"


def steps():
    """Prints the milliseconds that a training step takes: once to warm up, then for each input line."""
    import torch
    import torchvision

    model, images = torchvision.models.resnet50().cuda(), torch.randn(48, 3, 224, 224, device="cuda")
    optimiser, count = torch.optim.SGD(model.parameters(), 1e-6), 10
    while True:
        start = time.perf_counter()
        for _ in range(count):
            optimiser.zero_grad()
            model(images).square().mean().backward()
            optimiser.step()
        torch.cuda.synchronize()
        print((time.perf_counter() - start) * 1000 / count, flush=True)
        if not sys.stdin.readline():
            sys.exit()


if __name__ == "__main__":
    outcome = globals()[sys.argv[1]]()
    time.sleep(LINGER)
    print("done:", outcome)
