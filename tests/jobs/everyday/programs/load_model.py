"""Loads a Llama of 5 GiB with `device_map="auto"`, and runs it once.

The checkpoint is written from the model's configuration, as a sparse file: every weight is zero.
"auto" keeps a tenth of the free memory back. `load_model.py sequential` plans with all of it, in thin layers.
"""

import json
import struct
import sys

import torch
from take import meet
from transformers import AutoModelForCausalLM, LlamaConfig

USUAL = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 18}
THIN = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 80, "vocab_size": 1024}
(DEVICE_MAP,) = sys.argv[1:] or ["auto"]


def write_checkpoint(folder):
    config = LlamaConfig(**(USUAL if DEVICE_MAP == "auto" else THIN), dtype="float32")
    config.save_pretrained(folder)
    with torch.device("meta"):
        weights = AutoModelForCausalLM.from_config(config).state_dict()
    index, end = {"__metadata__": {"format": "pt"}}, 0
    for name, weight in weights.items():
        index[name] = {"dtype": "F32", "shape": weight.shape, "data_offsets": [end, end + weight.nbytes]}
        end += weight.nbytes
    header = json.dumps(index).encode()
    header += b" " * (-len(header) % 8)
    with open(f"{folder}/model.safetensors", "wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        file.truncate(file.tell() + end)


write_checkpoint("model")
model = AutoModelForCausalLM.from_pretrained("model", device_map=DEVICE_MAP)
with torch.no_grad():
    logits = model(torch.tensor([[1, 2, 3]], device="cuda")).logits
meet(1)
places = sorted({str(place) for place in getattr(model, "hf_device_map", {"": model.device.index}).values()})
print(f"done: logits of {tuple(logits.shape)}, with weights on {' and '.join(places)}")
