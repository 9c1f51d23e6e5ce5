"""Writes the files of a benchmark: its program, plan, inputs and expected result."""

import numpy as np
import torch
import transformers
from with_dtensor import TorchOps
from with_numpy import NumpyOps
from workloads import JACOBI_STEP_COUNT, RANK_COUNT, jacobi, rows_to_columns

import xdsl_shard

JACOBI = """
func.func @main(%u: !u) -> !u {{
  %zero = arith.constant 0.0 : f32
  %quarter = arith.constant dense<0.25> : !u
  %first = arith.constant 0 : index
  %one = arith.constant 1 : index
  %sweeps = arith.constant {step_count} : index
  %final = scf.for %i = %first to %sweeps step %one iter_args(%now = %u) -> (!u) {{
    %p = tensor.pad %now low[1, 1] high[1, 1] {{
    ^bb0(%row: index, %column: index):
      tensor.yield %zero : f32
    }} : !u to !padded
    %north = tensor.extract_slice %p[0, 1] [{rows}, {columns}] [1, 1] : !padded to !u
    %south = tensor.extract_slice %p[2, 1] [{rows}, {columns}] [1, 1] : !padded to !u
    %west = tensor.extract_slice %p[1, 0] [{rows}, {columns}] [1, 1] : !padded to !u
    %east = tensor.extract_slice %p[1, 2] [{rows}, {columns}] [1, 1] : !padded to !u
    %two = arith.addf %north, %south : !u
    %three = arith.addf %two, %west : !u
    %four = arith.addf %three, %east : !u
    %next = arith.mulf %quarter, %four : !u
    scf.yield %next : !u
  }}
  return %final : !u
}}
"""
IDENTITY = "func.func @main(%x: !u) -> !u {{\n  return %x : !u\n}}\n"

MEGATRON_SPLITS = {
    "*.[qkv]_proj.weight": 0,
    "*.o_proj.weight": 1,
    "*.gate_proj.weight": 0,
    "*.up_proj.weight": 0,
    "*.down_proj.weight": 1,
}


class WorkloadModule(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *arguments):
        return self.function(TorchOps(), *arguments)


def write_benchmark_files(directory, program, names, splits, result_split, inputs, expected):
    def make_split(dim):
        return [] if dim is None else [*[[]] * dim, "d"]

    directory.mkdir()
    arguments = {key: make_split(dim) for key, dim in splits.items()}
    plan = xdsl_shard.Plan(
        {"d": RANK_COUNT}, arguments, {"result0": make_split(result_split)}, list(names)
    )
    (directory / "program.mlir").write_text(str(program))
    (directory / "plan.toml").write_text(plan.to_toml())
    np.savez(directory / "inputs.npz", *inputs)
    np.save(directory / "expected.npy", expected)


def prepare_workload(directory, workload):
    inputs = workload.generate_inputs()
    if text := {jacobi: JACOBI, rows_to_columns: IDENTITY}.get(workload.function):
        rows, columns = inputs[0].shape
        program = (
            f"!u = tensor<{rows}x{columns}xf32>\n!padded = tensor<{rows + 2}x{columns + 2}xf32>\n"
        )
        program += text.format(rows=rows, columns=columns, step_count=JACOBI_STEP_COUNT)
    else:
        program, _ = xdsl_shard.from_torch(
            WorkloadModule(workload.function), [*map(torch.from_numpy, inputs)]
        )
    splits = dict(zip(workload.arguments, workload.splits))
    expected = workload.function(NumpyOps(), *inputs)
    write_benchmark_files(
        directory, program, workload.arguments, splits, workload.result_split, inputs, expected
    )


def create_llama(
    layer_count, width, intermediate_size, head_count, kv_head_count, batch_size, token_count
):
    config = transformers.LlamaConfig(
        vocab_size=96,
        hidden_size=width,
        intermediate_size=intermediate_size,
        num_hidden_layers=layer_count,
        num_attention_heads=head_count,
        num_key_value_heads=kv_head_count,
    )
    ids = torch.randint(0, 96, (batch_size, token_count))
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "use_cache": False}
    return transformers.LlamaForCausalLM(config), inputs, MEGATRON_SPLITS, None


def create_resnet18():
    config = transformers.ResNetConfig(
        hidden_sizes=[64, 128, 256, 512], depths=[2, 2, 2, 2], layer_type="basic", num_labels=1000
    )
    inputs = {"pixel_values": torch.randn(4, 3, 224, 224)}
    return transformers.ResNetForImageClassification(config), inputs, {"pixel_values": 0}, 0


MODELS = {
    "llama-4x768": lambda: create_llama(4, 768, 2048, 12, 4, 2, 256),
    "resnet18-4x224x224": create_resnet18,
    "llama-3-layers": lambda: create_llama(3, 32, 64, 4, 2, 4, 12),
    "llama-32-layers": lambda: create_llama(32, 32, 64, 4, 2, 4, 12),
}


@torch.no_grad()
def prepare_model(directory):
    """Write the model's files to `directory`. Return a function that runs it in eager PyTorch."""
    torch.manual_seed(0)
    model, inputs, splits, result_split = MODELS[directory.name]()
    program, names = xdsl_shard.from_torch(model.eval(), inputs)
    values = inputs | model.state_dict()
    arrays = [values[name].numpy() for name in names]
    write_benchmark_files(
        directory, program, names, splits, result_split, arrays, model(**inputs).logits.numpy()
    )
    return torch.inference_mode()(lambda: model(**inputs))
