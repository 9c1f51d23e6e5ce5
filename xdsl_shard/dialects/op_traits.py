"""
Traits that passes and analyses query, attached to upstream ops.

They are only markers, so xDSL's own passes are unaffected.
"""

from collections.abc import Iterable

from xdsl.dialects import arith, bufferization, complex, math, memref, tensor
from xdsl.ir import Dialect, Operation
from xdsl.traits import OpTrait

from xdsl_shard.dialects import shard
from xdsl_shard.dialects.patches import arith as patched_arith
from xdsl_shard.dialects.patches import math as patched_math
from xdsl_shard.dialects.patches import tensor as patched_tensor


class MarkerTrait(OpTrait):
    """A trait with no parameters. Unregistered ops never have it."""

    @classmethod
    def attach(cls, op_types: Iterable[type[Operation]]) -> None:
        for op_type in op_types:
            op_type.traits.add_trait(cls())

    @classmethod
    def attach_by_name(cls, dialect: Dialect, names: str) -> None:
        """Attach the trait to the ops of `dialect` with the space-separated mnemonics `names`."""
        op_types = {op_type.name: op_type for op_type in dialect.operations}
        cls.attach(op_types[f"{dialect.name}.{name}"] for name in names.split())

    @classmethod
    def applies_to(cls, op: Operation) -> bool:
        return op.has_trait(cls, value_if_unregistered=False)


class Elementwise(MarkerTrait):
    """Each result element depends only on the operands' elements at the same index."""


class Additive(MarkerTrait):
    """The op is jointly linear in its operands, so it can be applied to partial sums."""


class IntegerDivision(MarkerTrait):
    """The op fails if its second operand is zero."""


class MayTrap(MarkerTrait):
    """The op fails for some operand values."""


class PreservesShape(MarkerTrait):
    """The result has the shape of the first operand."""


class HasDynamicSizeOperands(MarkerTrait):
    """The last operands are the sizes of the result's dynamic dimensions."""


class Division(MarkerTrait):
    """The second operand is an integer or floating-point divisor."""


class PositiveDomain(MarkerTrait):
    """The result is finite only if the first operand is positive."""


class PreservesValues(MarkerTrait):
    """The result's elements are elements of the operands, possibly in another type."""


class TensorView(MarkerTrait):
    """The result is a reshape or a slice of the first operand, and needs no memory of its own."""


class IntegerCast(MarkerTrait):
    """The op converts between integer types."""


class CorrectlyRounded(MarkerTrait):
    """IEEE 754 requires the result to be the exact value, rounded once."""


class Exact(MarkerTrait):
    """A `math` or `complex` op that does not round."""


class Discontinuous(MarkerTrait):
    """A small change in a float operand can cause a large change in the result."""


class BoundedByOne(MarkerTrait):
    """The result is in [-1, 1]."""


class UnitCost(MarkerTrait):
    """A `math` op that takes about as long as an addition."""


class RoundsInternally(MarkerTrait):
    """A tensor op that does inexact floating-point arithmetic, and has no scalar body."""


class Sorts(MarkerTrait):
    """The op orders the elements of its first operand by a comparison in its body."""


_DIVISION_OPS = (
    *(arith.DivSIOp, arith.FloorDivSIOp, arith.CeilDivSIOp, arith.RemSIOp),
    *(arith.DivUIOp, arith.CeilDivUIOp, arith.RemUIOp),
)

_ARITH, _MATH = patched_arith.DIALECT, patched_math.DIALECT

for _dialect in (_ARITH, _MATH, complex.Complex):
    Elementwise.attach(_dialect.operations)
Additive.attach((arith.AddfOp, arith.AddiOp, arith.SubfOp, arith.SubiOp, arith.NegfOp))
IntegerDivision.attach(_DIVISION_OPS)
MayTrap.attach((*_DIVISION_OPS, math.IPowIOp))
PreservesShape.attach((tensor.CastOp, patched_tensor.BitcastOp, memref.CastOp))
PreservesShape.attach((bufferization.ToTensorOp, bufferization.ToBufferOp))
HasDynamicSizeOperands.attach((tensor.EmptyOp, tensor.SplatOp, patched_tensor.GenerateOp))
HasDynamicSizeOperands.attach((memref.AllocOp, memref.AllocaOp, bufferization.AllocTensorOp))
Division.attach((*_DIVISION_OPS, arith.DivfOp, patched_arith.RemfOp))
PositiveDomain.attach_by_name(_MATH, "sqrt rsqrt log log2 log10 log1p powf")
PositiveDomain.attach_by_name(complex.Complex, "sqrt rsqrt log log1p")
TensorView.attach_by_name(tensor.Tensor, "cast collapse_shape expand_shape extract_slice reshape")
IntegerCast.attach_by_name(_ARITH, "extsi extui trunci index_cast")
PreservesValues.attach_by_name(
    _ARITH, "index_cast index_castui extsi extui trunci extf truncf select"
)
PreservesValues.attach_by_name(
    tensor.Tensor,
    "cast collapse_shape expand_shape reshape extract extract_slice insert insert_slice concat "
    "from_elements splat pad",
)
PreservesValues.attach_by_name(memref.MemRef, "load cast subview")
PreservesValues.attach((shard.ShardOp, shard.AllGatherOp, shard.AllSliceOp, shard.AllToAllOp))
CorrectlyRounded.attach_by_name(_ARITH, "addf subf mulf divf truncf")
CorrectlyRounded.attach_by_name(_MATH, "sqrt")
Exact.attach_by_name(_MATH, "absf clampf copysign")
Exact.attach_by_name(complex.Complex, "conj create constant im neg re")
Discontinuous.attach_by_name(_ARITH, "cmpf fptosi fptoui remf")
Discontinuous.attach_by_name(_MATH, "ceil floor round roundeven trunc")
BoundedByOne.attach_by_name(_MATH, "tanh erf sin cos")
UnitCost.attach_by_name(_MATH, "absf absi fma floor ceil fpowi")
