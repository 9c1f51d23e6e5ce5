"""A custom op that supports propagation, partitioning, cost estimation and execution."""

import numpy as np
from xdsl.dialects.builtin import TensorType
from xdsl.ir import Dialect
from xdsl.irdl import IRDLOperation, irdl_op_definition, operand_def, result_def, traits_def
from xdsl.universe import Universe

from xdsl_shard import NumpySemantics, ShardingRule


class RmsNorm(NumpySemantics):
    def evaluate(self, op, x, weight):
        return (x / np.sqrt(np.mean(x * x, axis=1, keepdims=True) + 1e-6) * weight,)


@irdl_op_definition
class RmsNormOp(IRDLOperation):
    name = "demo.rms_norm"
    x = operand_def(TensorType)
    weight = operand_def(TensorType)
    result = result_def(TensorType)
    # Rows may be split in any way, but the op needs all of each row.
    traits = traits_def(ShardingRule("ij,j->ij", whole="j"), RmsNorm())


# The entry point in pyproject.toml names this, so that xdsl-opt and xdsl-shard can read the op.
UNIVERSE = Universe(all_dialects={"demo": lambda: Dialect("demo", [RmsNormOp])})
