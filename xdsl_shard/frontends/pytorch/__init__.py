"""
Export of PyTorch modules through torch-mlir. Requires the extra `xdsl-shard[torch]`.

`tracing` produces a graph of ATen ops, `rewriting` replaces those that torch-mlir lowers
incorrectly, and `lowering` runs torch-mlir in a child process.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from xdsl_shard.errors import InputError


def from_torch(
    module: Any, example_inputs: Sequence[object] | Mapping[str, object]
) -> tuple[ModuleOp, tuple[str, ...]]:
    """
    Export the `torch.nn.Module` `module` for the shapes of `example_inputs`. Return the IR and the
    names of its arguments.

    The arguments are the tensors in `example_inputs`, named by their dotted paths, and then the
    weights, named as in the module's `state_dict`. Other inputs become constants. The results are
    the tensors that `module` returns, and then the new values of the arguments that it updates.
    Neither `module` nor `example_inputs` is modified.
    """
    try:
        from xdsl_shard.frontends.pytorch.export import export_module
    except ImportError as error:
        raise InputError(f"from_torch: {error}; install xdsl-shard with its torch extra") from None
    return export_module(module, example_inputs)
