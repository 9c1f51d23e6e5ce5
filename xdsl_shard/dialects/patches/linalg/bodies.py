"""Builders for the scalar bodies of named linalg ops. They emit under an `ImplicitBuilder`."""

from collections.abc import Callable, Sequence

from xdsl.builder import ImplicitBuilder
from xdsl.dialects import arith, complex, math
from xdsl.dialects.builtin import (
    AnyFloat,
    ComplexType,
    FloatAttr,
    IndexType,
    IntegerAttr,
    IntegerType,
    f64,
    i1,
    i32,
)
from xdsl.dialects.linalg.ops import IndexOp, YieldOp
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue
from xdsl.utils.exceptions import VerifyException

from xdsl_shard.dialects.patches._types import get_element_type

_OpBuilder = Callable[..., Operation] | None

# For each scalar function, its op on floats, integers, `i1` and complex numbers, in that order.
_FUNCTION_OPS: dict[str, tuple[_OpBuilder, ...]] = {
    "add": (arith.AddfOp, arith.AddiOp, arith.OrIOp, complex.AddOp),
    "sub": (arith.SubfOp, arith.SubiOp, None, complex.SubOp),
    "mul": (arith.MulfOp, arith.MuliOp, arith.AndIOp, complex.MulOp),
    "div": (arith.DivfOp, arith.DivSIOp, None, complex.DivOp),
    "div_unsigned": (None, arith.DivUIOp),
    "max_signed": (arith.MaximumfOp, arith.MaxSIOp, arith.MaxSIOp),
    "min_signed": (arith.MinimumfOp, arith.MinSIOp, arith.MinSIOp),
    "max_unsigned": (arith.MaximumfOp, arith.MaxUIOp, arith.MaxUIOp),
    "min_unsigned": (arith.MinimumfOp, arith.MinUIOp, arith.MinUIOp),
    "powf": (math.PowFOp,),
    "exp": (math.ExpOp,),
    "log": (math.LogOp,),
    "abs": (math.AbsFOp,),
    "ceil": (math.CeilOp,),
    "floor": (math.FloorOp,),
    "negf": (arith.NegfOp,),
    "round": (math.RoundOp,),
    "sqrt": (math.SqrtOp,),
    "rsqrt": (math.RsqrtOp,),
    "tanh": (math.TanhOp,),
    "erf": (math.ErfOp,),
    "square": (lambda x: arith.MulfOp(x, x),),
    "reciprocal": (lambda x: arith.DivfOp(arith.ConstantOp(FloatAttr(1.0, x.type)), x),),
}
_BINARY_FUNCTIONS = tuple(_FUNCTION_OPS)[: tuple(_FUNCTION_OPS).index("exp")]


def build_body(operands: Sequence[SSAValue], body: Callable[..., Sequence[SSAValue]]) -> Region:
    """Return a region that takes an element of each operand and yields `body(*elements)`."""
    block = Block(arg_types=[get_element_type(operand.type) for operand in operands])
    with ImplicitBuilder(block):
        YieldOp(*body(*block.args))
    return Region(block)


def get_arity(function: str) -> int:
    return 3 if function == "select" else 2 if function in _BINARY_FUNCTIONS else 1


def emit_scalar_function(function: str, *values: SSAValue) -> SSAValue:
    """Emit linalg's scalar `function` on `values`, with the op that supports their type."""
    if function == "select":
        return arith.SelectOp(*values).result
    type = values[0].type
    type_matches = (
        isinstance(type, AnyFloat),
        isinstance(type, IntegerType | IndexType) and type != i1,
        type == i1,
        isinstance(type, ComplexType),
    )
    for matches, builder in zip(type_matches, _FUNCTION_OPS[function]):
        if matches and builder and values[-1].type == type:
            return builder(*values).results[0]
    types = " and ".join(str(value.type) for value in values)
    raise VerifyException(f"cannot apply {function} to {types}")


def emit_cast(value: SSAValue, target: Attribute, unsigned: bool = False) -> SSAValue:
    """Emit a cast of `value` to the type `target`, unless it already has that type."""
    if value.type == target:
        return value
    return _select_cast_op(value.type, target, unsigned)(value, target).results[0]


def _select_cast_op(
    source: Attribute, target: Attribute, unsigned: bool
) -> Callable[..., Operation]:
    if isinstance(source, AnyFloat) and isinstance(target, AnyFloat):
        if source.bitwidth != target.bitwidth:
            return arith.ExtFOp if source.bitwidth < target.bitwidth else arith.TruncFOp
    elif isinstance(source, AnyFloat) and isinstance(target, IntegerType):
        return arith.FPToUIOp if unsigned else arith.FPToSIOp
    elif isinstance(source, IntegerType) and isinstance(target, AnyFloat):
        return arith.UIToFPOp if unsigned else arith.SIToFPOp
    elif isinstance(source, IntegerType) and isinstance(target, IntegerType):
        if source.bitwidth < target.bitwidth:
            return arith.ExtUIOp if unsigned else arith.ExtSIOp
        return arith.TruncIOp
    elif {type(source), type(target)} == {IndexType, IntegerType}:
        return arith.IndexCastOp
    raise VerifyException(f"cannot cast {source} to {target}")


def emit_multiply_add(
    inputs: Sequence[SSAValue], accumulator: SSAValue, unsigned: bool
) -> SSAValue:
    """Emit `accumulator + inputs[0] * inputs[1]`. If quantized, `inputs[2:]` are zero points."""
    factors: list[SSAValue] = []
    for input_index in (0, 1):
        factor = emit_cast(inputs[input_index], accumulator.type, unsigned)
        if len(inputs) == 4:
            factor = emit_scalar_function(
                "sub", factor, emit_cast(inputs[input_index + 2], accumulator.type)
            )
        factors.append(factor)
    return emit_scalar_function("add", accumulator, emit_scalar_function("mul", *factors))


def emit_random_number(low: SSAValue, high: SSAValue, seed: SSAValue, type: Attribute) -> SSAValue:
    """Emit the body of `fill_rng_2d`: a linear congruential step per loop index, then scaling."""
    multiplier, increment = (
        arith.ConstantOp(IntegerAttr(n, i32)).result for n in (1103515245, 12345)
    )
    state = seed
    for loop in (0, 1):
        state = emit_scalar_function("add", emit_cast(IndexOp(loop).result, i32), state)
        state = emit_scalar_function(
            "add", emit_scalar_function("mul", state, multiplier), increment
        )
    step, offset = (
        arith.ConstantOp(FloatAttr(x, f64)).result for x in (2.3283064e-10, 2147483647.0)
    )
    scale = emit_scalar_function("mul", emit_scalar_function("sub", high, low), step)
    scaled = emit_scalar_function(
        "mul", emit_scalar_function("add", offset, emit_cast(state, f64)), scale
    )
    return emit_cast(emit_scalar_function("add", scaled, low), type)
