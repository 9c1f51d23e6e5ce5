"""The reductions that can be split, and their mapping to the kinds of `shard.all_reduce`."""

from collections.abc import Callable
from dataclasses import dataclass
from math import inf

from xdsl.dialects import arith, complex
from xdsl.dialects.builtin import (
    AnyFloat,
    ArrayAttr,
    ComplexType,
    FloatAttr,
    IndexType,
    IntegerAttr,
    IntegerType,
    UnrealizedConversionCastOp,
)
from xdsl.dialects.shard import ReductionKind
from xdsl.ir import Attribute, BlockArgument, Operation, SSAValue

from xdsl_shard.dialects.element_types import get_numpy_dtype
from xdsl_shard.dialects.reductions import (
    OPERATORS,
    OPERATORS_BY_OP_NAME,
    get_operator,
)


def build_scalar_attribute(value: float, element: Attribute) -> IntegerAttr | FloatAttr:
    if isinstance(element, AnyFloat):
        return FloatAttr(float(value), element)
    assert isinstance(element, IntegerType | IndexType)
    return IntegerAttr(int(value), element)


def build_constant_ops(value: float, element: Attribute) -> list[Operation]:
    """Return ops whose last result is `value`. `arith` has no complex or unsigned constants."""
    if isinstance(element, ComplexType):
        parts = [FloatAttr(part, element.element_type) for part in (float(value), 0.0)]
        return [complex.ConstantOp(ArrayAttr(parts), element)]
    if isinstance(element, IntegerType) and element != (signless := IntegerType(element.bitwidth)):
        signless_constant = arith.ConstantOp(build_scalar_attribute(value, signless))
        return [signless_constant, UnrealizedConversionCastOp.get([signless_constant], [element])]
    return [arith.ConstantOp(build_scalar_attribute(value, element))]


def build_constant(value: float, element: Attribute) -> SSAValue:
    return build_constant_ops(value, element)[-1].results[0]


def _get_bit_width(element: Attribute) -> int:
    return 8 * get_numpy_dtype(element).itemsize


def _flip_sign_bit(x: SSAValue, element: Attribute) -> SSAValue:
    """Map unsigned order to signed order. The mapping is its own inverse."""
    return arith.XOrIOp(x, build_constant(-(2 ** (_get_bit_width(element) - 1)), element)).result


def _flip_negatives(bits: SSAValue) -> SSAValue:
    """Map float bit patterns to integers of the same order. The mapping is its own inverse."""
    is_negative = arith.CmpiOp(bits, build_constant(0, bits.type), "slt")
    flipped = arith.XOrIOp(
        bits, build_constant(2 ** (_get_bit_width(bits.type) - 1) - 1, bits.type)
    )
    return arith.SelectOp(is_negative, flipped, bits).result


@dataclass(frozen=True)
class ReductionEncoding:
    """Conversions before and after the collective. Both callbacks require an `ImplicitBuilder`."""

    encode: Callable[[SSAValue, Attribute], SSAValue]
    decode: Callable[[SSAValue, Attribute], SSAValue]

    def get_wire_type(self, element: Attribute) -> Attribute:
        return IntegerType(_get_bit_width(element)) if isinstance(element, AnyFloat) else element


def _build_nan_ignoring_encoding(nan_sign: int) -> ReductionEncoding:
    """
    Encode floats as ordered integers. NaN is the minimum if `nan_sign` is -1, the maximum if 1.
    """

    def encode(x: SSAValue, element: Attribute) -> SSAValue:
        wire_type = IntegerType(_get_bit_width(element))
        extreme = 2 ** (_get_bit_width(element) - 1) - 1
        # Either extreme decodes to a NaN.
        encoded_nan = build_constant(extreme if nan_sign > 0 else -extreme - 1, wire_type)
        ordered = _flip_negatives(arith.BitcastOp(x, wire_type).result)
        return arith.SelectOp(arith.CmpfOp(x, x, "uno"), encoded_nan, ordered).result

    return ReductionEncoding(
        encode, lambda x, element: arith.BitcastOp(_flip_negatives(x), element).result
    )


@dataclass(frozen=True)
class Combiner:
    kind: ReductionKind
    identity: float | None = None
    """The initial value on all but a group's first device. None if the reduction is idempotent."""
    encoding: ReductionEncoding | None = None


SUM = Combiner(ReductionKind.SUM, get_operator(ReductionKind.SUM).identity)
PRODUCT = Combiner(ReductionKind.PRODUCT, get_operator(ReductionKind.PRODUCT).identity)
MAX, MIN = Combiner(ReductionKind.MAX), Combiner(ReductionKind.MIN)
AND, OR = Combiner(ReductionKind.BITWISE_AND), Combiner(ReductionKind.BITWISE_OR)
XOR = Combiner(ReductionKind.BITWISE_XOR, get_operator(ReductionKind.BITWISE_XOR).identity)
_UNSIGNED = ReductionEncoding(_flip_sign_bit, _flip_sign_bit)
UNSIGNED_MAX = Combiner(ReductionKind.MAX, encoding=_UNSIGNED)
UNSIGNED_MIN = Combiner(ReductionKind.MIN, encoding=_UNSIGNED)
NUMBER_MAX = Combiner(ReductionKind.MAX, encoding=_build_nan_ignoring_encoding(-1))
NUMBER_MIN = Combiner(ReductionKind.MIN, encoding=_build_nan_ignoring_encoding(1))

_COMBINERS_BY_KIND = {
    combiner.kind: combiner for combiner in (SUM, PRODUCT, MAX, MIN, AND, OR, XOR)
}
_COMBINERS_BY_OP_NAME = {
    **{name: _COMBINERS_BY_KIND[operator.kind] for name, operator in OPERATORS_BY_OP_NAME.items()},
    **dict.fromkeys(("arith.subf", "arith.subi", "math.fma"), SUM),
    "arith.maxnumf": NUMBER_MAX,
    "arith.minnumf": NUMBER_MIN,
    "arith.maxui": UNSIGNED_MAX,
    "arith.minui": UNSIGNED_MIN,
}
_ACCUMULATOR_OPERAND_INDICES = {"arith.subf": 0, "arith.subi": 0, "math.fma": 2}
_I1_COMBINERS = {
    **{
        _COMBINERS_BY_KIND[operator.kind]: _COMBINERS_BY_KIND[operator.kind_on_i1]
        for operator in OPERATORS
    },
    UNSIGNED_MAX: OR,
    UNSIGNED_MIN: AND,
}


@dataclass(frozen=True)
class MinMaxPattern:
    """A compare and select, normalized to the condition under which `candidate` is selected."""

    candidate: SSAValue
    is_max: bool
    is_strict: bool
    order: str
    """The first letter of the predicate: `o` for floats, `s` or `u` for integers."""

    @staticmethod
    def from_select(
        select: Operation, accumulator: SSAValue, extremum: SSAValue
    ) -> MinMaxPattern | None:
        """
        Match a `select` that retains or replaces `accumulator` by comparing a candidate with
        `extremum`, the running minimum or maximum. Return None if it does not match.
        """
        if not isinstance(select, arith.SelectOp) or accumulator not in (select.lhs, select.rhs):
            return None
        compare = select.cond.owner
        if not isinstance(compare, arith.CmpfOp | arith.CmpiOp) or extremum not in compare.operands:
            return None
        is_float = isinstance(compare, arith.CmpfOp)
        predicates = (
            arith.CMPF_COMPARISON_OPERATIONS if is_float else arith.CMPI_COMPARISON_OPERATIONS
        )
        predicate = predicates[compare.predicate.value.data]
        order, relation = predicate[0], predicate[1:]
        if relation not in ("gt", "ge", "lt", "le") or compare.lhs is compare.rhs:
            return None
        is_max, is_strict = (relation[0] == "g") == (compare.rhs is extremum), relation[1] == "t"
        if select.lhs is accumulator:
            is_max, is_strict = not is_max, not is_strict
            order = {"o": "u", "u": "o"}[order] if is_float else order
        if is_float and order == "u":
            return None  # A NaN is selected and then always replaced, so the order would matter.
        return MinMaxPattern(
            compare.lhs if compare.rhs is extremum else compare.rhs, is_max, is_strict, order
        )

    @property
    def combiner(self) -> Combiner:
        pair = (UNSIGNED_MIN, UNSIGNED_MAX) if self.order == "u" else (MIN, MAX)
        return pair[self.is_max]

    def get_identity(self) -> float:
        """
        Return the identity of the reduction: the type's lowest value for max, highest for min.
        """
        sign_bit = 2 ** (_get_bit_width(self.candidate.type) - 1)
        lowest, highest = {"o": (-inf, inf), "s": (-sign_bit, sign_bit - 1), "u": (0, -1)}[
            self.order
        ]
        return lowest if self.is_max else highest


def match_combiner(accumulator: BlockArgument, yielded: SSAValue) -> Combiner | None:
    """Return the reduction's combiner, or None if the body uses `accumulator` in any other way."""
    combiner = _match_min_max_select(accumulator, yielded) or _match_combiner_chain(
        accumulator, yielded
    )
    if combiner is None or not yielded.has_one_use():
        return None
    return _I1_COMBINERS.get(combiner, combiner) if yielded.type == IntegerType(1) else combiner


def _match_combiner_chain(value: SSAValue, yielded: SSAValue) -> Combiner | None:
    """Match a single-use chain of ops from `value` to `yielded` that all have one combiner."""
    combiner = None
    while value is not yielded:
        if (use := value.get_unique_use()) is None:
            return None
        name = use.operation.name
        op_combiner = _COMBINERS_BY_OP_NAME.get(name)
        is_accumulator_operand = _ACCUMULATOR_OPERAND_INDICES.get(name, use.index) == use.index
        if op_combiner is None or not is_accumulator_operand or combiner not in (None, op_combiner):
            return None
        combiner, value = op_combiner, use.operation.results[0]
    return combiner


def _match_min_max_select(accumulator: SSAValue, yielded: SSAValue) -> Combiner | None:
    select = yielded.owner
    if not isinstance(select, arith.SelectOp):
        return None
    pattern = MinMaxPattern.from_select(select, accumulator, accumulator)
    if pattern is None or pattern.candidate not in (select.lhs, select.rhs):
        return None
    has_no_other_uses = len(list(accumulator.uses)) == 2 and select.cond.has_one_use()
    return pattern.combiner if has_no_other_uses else None
