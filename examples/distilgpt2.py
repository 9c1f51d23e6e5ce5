"""
Splits DistilGPT-2 over two MPI ranks, and generates the same greedy tokens as PyTorch.

It needs the torch extra and `transformers`, and downloads 350 MB from the Hugging Face hub.

    mpiexec -n 2 python distilgpt2.py "The best way to learn is"
"""

import sys

import numpy as np
from mpi4py.MPI import COMM_WORLD as comm

import xdsl_shard

MODEL, NEW_TOKENS = "distilbert/distilgpt2", 16
SPLITS = {
    "*.wte.weight": ["tp"],  # 50,257 rows; uneven shards are supported.
    "*.c_attn.weight": [[], "tp"],
    "*.c_fc.weight": [[], "tp"],
    "*.c_proj.weight": ["tp"],
}

# Only rank 0 uses PyTorch, to export the program and to compute the expected tokens.
job = None
if comm.rank == 0:
    import torch
    from huggingface_hub import hf_hub_download
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, attn_implementation="eager").eval()
    prompt = tokenizer(" ".join(sys.argv[1:]) or "The best way to learn is", return_tensors="pt")
    expected = model.generate(**prompt, max_new_tokens=NEW_TOKENS, do_sample=False)
    inputs = {"input_ids": expected, "attention_mask": torch.ones_like(expected)}
    module, names = xdsl_shard.from_torch(model, inputs | {"use_cache": False})
    checkpoint = hf_hub_download(MODEL, "model.safetensors")
    job = str(module), names, checkpoint, prompt.input_ids[0].tolist(), expected.shape
    del model
text, names, checkpoint, tokens, shape = comm.bcast(job)

plan = xdsl_shard.Plan({"tp": comm.size}, SPLITS, names=names)
program = xdsl_shard.compile(xdsl_shard.parse_module(text), plan, comm)
ids, files = np.zeros(shape, np.int64), xdsl_shard.ArrayFiles(checkpoint)
# Each rank reads only its shard of each weight.
_, mask, *weights = program.distribute(ids, np.ones_like(ids), *(files[x] for x in names[2:]))

while len(tokens) < shape[1]:
    ids[0, : len(tokens)] = tokens  # Attention is causal, so the trailing zeros have no effect.
    (logits,) = program(ids, mask, *weights)
    tokens.append(int(logits.gather()[0, len(tokens) - 1].argmax()))

if comm.rank == 0:
    print(tokenizer.decode(tokens))
    if tokens != expected[0].tolist():
        sys.exit(f"Token mismatch. PyTorch generated: {tokenizer.decode(expected[0])}")
    weight_bytes = sum(weight.shards[0].nbytes for weight in weights)
    print(f"These are PyTorch's tokens. Rank 0 holds {weight_bytes / 1e6:.0f} MB of weights.")
