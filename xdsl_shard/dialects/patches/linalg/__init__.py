"""
MLIR 22's linalg ops. All except `softmax` are structured, with MLIR's indexing maps and bodies.

The ops that xDSL defines keep their classes. `NAMED_OPS` maps each named op's name to its class.
"""

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.linalg import Linalg

from xdsl_shard.dialects.patches._patching import extend_dialect
from xdsl_shard.dialects.patches.linalg.attributes import ElementwiseKindAttr, TypeFnAttr
from xdsl_shard.dialects.patches.linalg.named import NAMED_OPS, NamedOp
from xdsl_shard.dialects.patches.linalg.ops import (
    BroadcastOp,
    GenericOp,
    MapOp,
    ReduceOp,
    SoftmaxOp,
    TransposeOp,
)

__all__ = [
    "DIALECT",
    "NAMED_OPS",
    "BroadcastOp",
    "GenericOp",
    "MapOp",
    "NamedOp",
    "ReduceOp",
    "SoftmaxOp",
    "TransposeOp",
    "rebuild_named_op_bodies",
]

DIALECT = extend_dialect(
    Linalg, [*NAMED_OPS.values(), MapOp, SoftmaxOp], [ElementwiseKindAttr, TypeFnAttr]
)


def rebuild_named_op_bodies(module: ModuleOp) -> None:
    """
    Rebuild the body of each named op, which may be wrong if built before this module's import.
    """
    for op in list(module.walk()):
        if isinstance(op, NamedOp):
            op.rebuild_body()
