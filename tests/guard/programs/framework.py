"""A framework on a real GPU: `framework.py NAME [MOST_MIB]`.

It computes, fills its budget, and computes again in a piece that it gives back. Then it prints the MiB that
it got, and holds them until its input ends. A wrong result is an error.
"""

import sys

import numpy

PIECE_MIB = 256
PIECE = PIECE_MIB << 20
MATRIX = numpy.random.default_rng(0).integers(0, 4, (256, 256)).astype("float32")


def with_torch():
    import torch

    matrix, graph = torch.from_numpy(MATRIX).cuda(), torch.cuda.CUDAGraph()
    product, side = torch.empty_like(matrix), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        matrix @ matrix  # cuBLAS cannot start during a capture
    with torch.cuda.graph(graph, stream=side):
        product.copy_(matrix @ matrix)

    def square():
        product.zero_()
        graph.replay()
        assert torch.equal(product, matrix @ matrix)
        return product.cpu().numpy()

    return lambda: torch.ones(PIECE, dtype=torch.uint8, device="cuda"), square, torch.OutOfMemoryError


def with_nccl():
    import torch
    import torch.distributed

    torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
    piece, square, refusal = with_torch()

    def reduced():
        product = torch.from_numpy(square()).cuda()
        torch.distributed.all_reduce(product)
        return product.cpu().numpy()

    return piece, reduced, refusal


def with_jax():
    import jax

    gpu = jax.devices("gpu")[0]
    matrix = jax.device_put(MATRIX, gpu)
    piece = lambda: jax.numpy.ones(PIECE, "uint8", device=gpu).block_until_ready()  # noqa: E731
    return piece, lambda: numpy.asarray(matrix @ matrix), (jax.errors.JaxRuntimeError, ValueError)


def with_cupy():
    import cupy

    matrix = cupy.asarray(MATRIX)
    return (
        lambda: cupy.ones(PIECE, "uint8"),
        lambda: (matrix @ matrix).get(),
        cupy.cuda.memory.OutOfMemoryError,
    )


def main(name, most_mib=8192):
    piece, square, refusal = globals()["with_" + name]()
    assert (square() == MATRIX @ MATRIX).all()
    pieces = []
    try:
        while len(pieces) * PIECE_MIB < int(most_mib):
            pieces.append(piece())
    except refusal:
        pieces.pop()
        assert (square() == MATRIX @ MATRIX).all()
        pieces.append(None)
    print(len(pieces) * PIECE_MIB, flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main(*sys.argv[1:])
