"""Writes a Llama of 5 GiB for llama.cpp, as a sparse file: every weight is zero, and a token is a byte."""

import math
import os
import sys

import gguf
import numpy

WIDTH, INNER, LAYERS = 2048, 8192, 40
TOKENS = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
LAYER = {
    **dict.fromkeys(["attn_norm", "ffn_norm"], (WIDTH,)),
    **dict.fromkeys(["attn_q", "attn_k", "attn_v", "attn_output"], (WIDTH, WIDTH)),
    **dict.fromkeys(["ffn_gate", "ffn_up"], (INNER, WIDTH)),
    "ffn_down": (WIDTH, INNER),
}
shapes = {"token_embd": (len(TOKENS), WIDTH), "output_norm": (WIDTH,), "output": (len(TOKENS), WIDTH)}
shapes.update({f"blk.{layer}.{name}": shape for layer in range(LAYERS) for name, shape in LAYER.items()})

writer = gguf.GGUFWriter(sys.argv[1], "llama")
writer.add_context_length(512)
writer.add_embedding_length(WIDTH)
writer.add_feed_forward_length(INNER)
writer.add_block_count(LAYERS)
writer.add_head_count(16)
writer.add_layer_norm_rms_eps(1e-5)
writer.add_tokenizer_model("llama")
writer.add_token_list(TOKENS)
writer.add_token_types([gguf.TokenType.UNKNOWN, *[gguf.TokenType.CONTROL] * 2, *[gguf.TokenType.BYTE] * 256])
size = 0
for name, shape in shapes.items():
    dtype = numpy.dtype("float16" if len(shape) == 2 else "float32")
    writer.add_tensor_info(f"{name}.weight", shape, dtype, math.prod(shape) * dtype.itemsize)
    size += math.prod(shape) * dtype.itemsize
writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_ti_data_to_file()
writer.close()
os.truncate(sys.argv[1], os.path.getsize(sys.argv[1]) + writer.data_alignment + size)
