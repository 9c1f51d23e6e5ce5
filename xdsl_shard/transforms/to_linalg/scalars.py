"""Scalar arithmetic written with Python's operators. It emits ops into the implicit builder."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from xdsl.dialects import arith
from xdsl.dialects import math as math_ops
from xdsl.dialects.builtin import (
    AnyFloat,
    DenseIntOrFPElementsAttr,
    FloatAttr,
    IndexType,
    IntegerAttr,
    IntegerType,
    Signedness,
    UnrealizedConversionCastOp,
    f32,
    i1,
)
from xdsl.ir import Attribute, Operation, SSAValue

from xdsl_shard.errors import InputError

type ScalarLike = Scalar | float
type OpBuilder = Callable[..., Operation]


def is_float(element: Attribute) -> bool:
    return isinstance(element, AnyFloat)


def is_unsigned(element: Attribute) -> bool:
    return isinstance(element, IntegerType) and element.signedness.data == Signedness.UNSIGNED


def _require_signless(*elements: Attribute) -> None:
    for element in elements:
        if isinstance(element, IntegerType) and element.signedness.data != Signedness.SIGNLESS:
            raise InputError(f"cannot compute with {element}; use a signless integer type")


def get_bitwidth(element: Attribute) -> int:
    return element.bitwidth if isinstance(element, AnyFloat | IntegerType) else 64


def get_value_range(element: Attribute) -> tuple[float, float]:
    """Return the minimum and maximum of type `element`. Integers are signed, except `i1`."""
    if is_float(element):
        return -math.inf, math.inf
    if element == i1:
        return 0, 1
    half = 1 << (get_bitwidth(element) - 1)
    return -half, half - 1


def emit_constant(number: float, element: Attribute) -> Scalar:
    if isinstance(element, AnyFloat):
        return Scalar.from_op(arith.ConstantOp(FloatAttr(float(number), element)))
    if is_unsigned(element):  # `arith.constant` gives signless scalars only.
        return emit_constant(number, IntegerType(get_bitwidth(element))).reinterpret_as(element)
    if isinstance(element, IntegerType | IndexType):
        return Scalar.from_op(arith.ConstantOp(IntegerAttr(int(number), element)))
    raise InputError(f"element type {element} is not supported")


def get_splat_value(value: SSAValue) -> float | None:
    """Return the value of a constant scalar or splat tensor, or None for any other `value`."""
    attribute = value.owner.value if isinstance(value.owner, arith.ConstantOp) else None
    if isinstance(attribute, IntegerAttr | FloatAttr):
        return attribute.value.data
    if isinstance(attribute, DenseIntOrFPElementsAttr):
        data, element_bytes = attribute.data.data, attribute.get_element_type().compile_time_size
        if data and data.startswith(memoryview(data)[element_bytes:]):
            number = next(attribute.iter_values())
            return None if isinstance(number, tuple) else number
    return None


def _define_binary_operator(integer_op: OpBuilder | None, float_op: OpBuilder | None = None):
    def method(self: Scalar, other: ScalarLike) -> Scalar:
        return self.apply_op(integer_op, float_op, other)

    return method


def _define_comparison(integer_predicate: str, float_predicate: str):
    def compare_integers(a: SSAValue, b: SSAValue) -> Operation:
        return arith.CmpiOp(
            a, b, integer_predicate.replace("s", "u") if a.type == i1 else integer_predicate
        )

    return _define_binary_operator(
        compare_integers, lambda a, b: arith.CmpfOp(a, b, float_predicate)
    )


@dataclass(frozen=True)
class Scalar:
    """An SSA value whose operators emit the op for its type. Integers are signed, except `i1`."""

    value: SSAValue

    @staticmethod
    def from_op(op: Operation) -> Scalar:
        return Scalar(op.results[0])

    @property
    def type(self) -> Attribute:
        return self.value.type

    def coerce_operand(self, other: ScalarLike) -> Scalar:
        """Return `other` as a `Scalar`. A Python number becomes a constant of `self.type`."""
        return other if isinstance(other, Scalar) else emit_constant(other, self.type)

    def apply_op(
        self, integer_op: OpBuilder | None, float_op: OpBuilder | None, *others: ScalarLike
    ) -> Scalar:
        _require_signless(self.type)
        if (build := float_op if is_float(self.type) else integer_op) is None:
            raise InputError(f"element type {self.type} is not supported")
        return Scalar.from_op(
            build(self.value, *(self.coerce_operand(other).value for other in others))
        )

    __add__ = _define_binary_operator(arith.AddiOp, arith.AddfOp)
    __sub__ = _define_binary_operator(arith.SubiOp, arith.SubfOp)
    __mul__ = _define_binary_operator(arith.MuliOp, arith.MulfOp)
    __truediv__ = _define_binary_operator(arith.DivSIOp, arith.DivfOp)
    __floordiv__ = _define_binary_operator(arith.FloorDivSIOp)
    __and__ = _define_binary_operator(arith.AndIOp)
    __or__ = _define_binary_operator(arith.OrIOp)
    __xor__ = _define_binary_operator(arith.XOrIOp)
    __lshift__ = _define_binary_operator(arith.ShLIOp)
    __rshift__ = _define_binary_operator(arith.ShRSIOp)
    __gt__ = _define_comparison("sgt", "ogt")
    __ge__ = _define_comparison("sge", "oge")
    equals = _define_comparison("eq", "oeq")
    not_equals = _define_comparison("ne", "une")

    def __rsub__(self, other: float) -> Scalar:
        return self.coerce_operand(other) - self

    def __rtruediv__(self, other: float) -> Scalar:
        return self.coerce_operand(other) / self

    def __neg__(self) -> Scalar:
        return self.apply_op(None, arith.NegfOp) if is_float(self.type) else 0 - self

    def exp(self) -> Scalar:
        return self.apply_op(None, math_ops.ExpOp)

    def max(self, other: ScalarLike, skip_nan: bool = False) -> Scalar:
        integer_op = arith.MaxUIOp if self.type == i1 else arith.MaxSIOp
        return self.apply_op(integer_op, arith.MaxnumfOp if skip_nan else arith.MaximumfOp, other)

    def min(self, other: ScalarLike, skip_nan: bool = False) -> Scalar:
        integer_op = arith.MinUIOp if self.type == i1 else arith.MinSIOp
        return self.apply_op(integer_op, arith.MinnumfOp if skip_nan else arith.MinimumfOp, other)

    def clamp(self, low: ScalarLike, high: ScalarLike, skip_nan: bool = False) -> Scalar:
        return self.max(low, skip_nan).min(high, skip_nan)

    def where(self, condition: Scalar, otherwise: ScalarLike) -> Scalar:
        return Scalar.from_op(
            arith.SelectOp(condition.value, self.value, self.coerce_operand(otherwise).value)
        )

    def to(self, target: Attribute, unsigned: bool = False) -> Scalar:
        """Convert to `target`. A float is rounded to the nearest integer, with saturation."""
        source, is_widening = self.type, get_bitwidth(target) > get_bitwidth(self.type)
        unsigned = unsigned or source == i1
        if source == target:
            return self
        if is_unsigned(source):
            return self.reinterpret_as(IntegerType(get_bitwidth(source))).to(target, unsigned=True)
        if is_unsigned(target) and not is_float(source):
            return self.to(IntegerType(get_bitwidth(target)), unsigned).reinterpret_as(target)
        _require_signless(source, target)
        if target == i1:
            return self.not_equals(0)
        build: OpBuilder
        if is_float(source):
            if not is_float(target):
                return self._round_to_integer(target)
            if get_bitwidth(source) == get_bitwidth(target):
                return self.to(f32).to(target)
            build = arith.ExtFOp if is_widening else arith.TruncFOp
        elif is_float(target):
            build = arith.UIToFPOp if unsigned else arith.SIToFPOp
        elif IndexType() in (source, target):
            build = arith.IndexCastOp
        elif is_widening:
            build = arith.ExtUIOp if unsigned else arith.ExtSIOp
        else:
            build = arith.TruncIOp
        return self._emit_cast(build, target)

    def reinterpret_as(self, target: Attribute) -> Scalar:
        """Return the same bits in an integer type of another signedness."""
        return Scalar.from_op(UnrealizedConversionCastOp.get([self.value], [target]))

    def _emit_cast(self, build: OpBuilder, target: Attribute) -> Scalar:
        return Scalar.from_op(build(self.value, target))

    def _round_to_integer(self, target: Attribute) -> Scalar:
        # max_value may not be representable as a float, but max_value + 1 is exact in f32.
        min_value, max_value = get_value_range(target)
        wide = self if get_bitwidth(self.type) >= 32 else self.to(f32)
        rounded = wide.apply_op(None, math_ops.RoundEvenOp).max(min_value, skip_nan=True)
        in_range = wide.coerce_operand(-min_value) > rounded
        return (
            rounded.where(in_range, 0)._emit_cast(arith.FPToSIOp, target).where(in_range, max_value)
        )
