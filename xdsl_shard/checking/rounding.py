"""Static analysis of the ops whose results depend on rounding, for the perturbed runs."""

from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
from xdsl.dialects import arith, func, linalg, math, memref, scf, tensor
from xdsl.dialects.builtin import (
    AnyFloat,
    ComplexType,
    ContainerType,
    IntegerAttr,
    MemRefType,
    ModuleOp,
)
from xdsl.dialects.linalg.abstract_ops import LinalgStructuredOperation
from xdsl.dialects.linalg.attrs import IteratorType
from xdsl.dialects.linalg.ops import IndexOp, YieldOp
from xdsl.ir import Attribute, BlockArgument, Operation, OpResult, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from xdsl_shard.dialects import shard
from xdsl_shard.dialects.numpy_semantics import NumpySemantics
from xdsl_shard.dialects.op_traits import (
    CorrectlyRounded,
    Discontinuous,
    Exact,
    IntegerCast,
    RoundsInternally,
    Sorts,
    TensorView,
)
from xdsl_shard.dialects.patches.linalg.ops import SoftmaxOp
from xdsl_shard.dialects.tm_tensor import ScatterOp
from xdsl_shard.reference.accumulation import match_float_accumulation
from xdsl_shard.reference.tm_tensor import match_sort_direction
from xdsl_shard.transforms.normalize.arg_reductions import ArgReduction

_REORDERABLE_OPS = (arith.AddfOp, arith.SubfOp, arith.MulfOp)
_INDEX_SOURCES = (
    IndexOp,
    tensor.ExtractOp,
    memref.LoadOp,
    ScatterOp,
    func.CallOp,
    scf.ForOp,
    scf.WhileOp,
)


class IntegerKind(Enum):
    """The values that are accepted for an integer, based on its values in the perturbed runs."""

    CATEGORICAL = auto()
    """Only the sampled values: the integer is derived from indices."""
    COUNT = auto()
    """Also the values between the samples, on their common stride."""
    QUANTIZED = auto()
    """Any value between the samples: the integer is a converted float."""


class SelectionMatch(NamedTuple):
    """An argmax, sort or top-k of operand 0, whose result `index_result` has the indices."""

    axis: int
    is_descending: bool
    prefers_last: bool
    """True if the last of equal keys comes first."""
    index_result: int


class FloatReduction(NamedTuple):
    """A floating-point sum or product, whose terms may be combined in any order."""

    accumulating_ops: frozenset[Operation]
    """The ops of the body that have the accumulator's precision."""
    is_product: bool


def _has_float_elements(type: Attribute) -> bool:
    element = type.get_element_type() if isinstance(type, ContainerType) else type
    return isinstance(type, ComplexType) or isinstance(element, AnyFloat | ComplexType)


def is_opaque(op: Operation) -> bool:
    """Return True if `op` computes with floats internally, with no scalar ops to perturb."""
    if isinstance(op, shard.ReductionOp) or op.has_trait(
        NumpySemantics, value_if_unregistered=False
    ):
        return any(map(_has_float_elements, op.result_types))
    return RoundsInternally.applies_to(op) or isinstance(op, SoftmaxOp)


def _is_approximated(op: Operation) -> bool:
    """True for scalar functions, such as `math.exp`, that libraries round differently."""
    return (
        op.dialect_name() in ("math", "complex")
        and not any(trait.applies_to(op) for trait in (Exact, CorrectlyRounded, Discontinuous))
        and any(map(_has_float_elements, op.result_types))
    )


def _is_discontinuous(op: Operation) -> bool:
    """
    Return True if a small change in an operand of `op` can cause a large change in its result.

    A comparison that only selects one of its operands is a maximum or minimum, which is continuous.
    """
    if isinstance(op, arith.CmpfOp):
        if (parent := op.parent_op()) and Sorts.applies_to(parent):
            return False  # Its operands in two runs are different elements.
        return op.lhs is not op.rhs and not all(
            isinstance(use.operation, arith.SelectOp)
            and {use.operation.lhs, use.operation.rhs} == {op.lhs, op.rhs}
            for use in op.result.uses
        )
    if op.has_trait(NumpySemantics, value_if_unregistered=False):
        return not is_opaque(op)
    return Discontinuous.applies_to(op)


def _has_reduction_loop(op: Operation) -> bool:
    return isinstance(op, LinalgStructuredOperation) and any(
        iterator_type.data == IteratorType.REDUCTION for iterator_type in op.get_iterator_types()
    )


def _match_reduction(op: Operation) -> FloatReduction | None:
    if op.name in ("tm_tensor.scan", "tm_tensor.scatter"):
        accumulators = op.regions[0].block.args[:1]
    elif isinstance(op, LinalgStructuredOperation) and _has_reduction_loop(op):
        accumulators = op.body.block.args[len(op.inputs) :]
    else:
        return None
    matches = [
        x for index, arg in enumerate(accumulators) if (x := match_float_accumulation(arg, index))
    ]
    if not matches:
        return None
    return FloatReduction(
        frozenset(x.op for match in matches for x in match.values if isinstance(x, OpResult)),
        any(match.combine is np.multiply for match in matches),
    )


def _match_selection(op: Operation) -> SelectionMatch | None:
    if op.name == "tosa.argmax" and isinstance(axis := op.properties["axis"], IntegerAttr):
        return SelectionMatch(axis.value.data, True, False, 0)
    if Sorts.applies_to(op):
        direction = match_sort_direction(op.regions[0])
        axis = op.dimension.value.data  # pyright: ignore[reportAttributeAccessIssue]
        return None if direction is None else SelectionMatch(axis, direction == "g", False, 1)
    if not isinstance(op, linalg.ops.GenericOp) or (len(op.inputs), len(op.results)) != (1, 2):
        return None
    match = ArgReduction.from_generic(op, 0) or ArgReduction.from_generic(op, 1)
    input_map = op.indexing_maps.data[0].data
    if match is None or input_map != input_map.identity(input_map.num_dims):
        return None
    pattern = match.pattern
    return SelectionMatch(
        match.loop, pattern.is_max, not pattern.is_strict, 1 - match.value_output_index
    )


def build_magnitude_op(op: Operation, reduction: FloatReduction) -> Operation:
    """Return a detached copy of `op` that adds the absolute values of its terms."""
    if not isinstance(op, LinalgStructuredOperation):
        return op.clone()
    copy = op.clone()
    copies = dict(zip(op.walk(), copy.walk()))
    ops = [copies[inner] for inner in op.walk() if inner in reduction.accumulating_ops]
    accumulated = set[SSAValue](copy.body.block.args[len(op.inputs) :])
    accumulated.update(x for inner in ops if inner.name != "arith.mulf" for x in inner.results)
    for combiner in ops:
        if combiner.name == "math.fma":
            uses = [(combiner, 0), (combiner, 1)]
        elif combiner.name in ("arith.addf", "arith.subf"):
            term_index = int(combiner.operands[0] in accumulated)
            product, uses = combiner.operands[term_index].owner, [(combiner, term_index)]
            # A product keeps its form, so that the reference still runs it as a contraction.
            if isinstance(product, arith.MulfOp) and product.parent is combiner.parent:
                uses = [(product, 0), (product, 1)]
        else:
            continue
        for user, index in uses:
            absolute = math.AbsFOp(user.operands[index])
            Rewriter.insert_op(absolute, InsertPoint.before(user))
            user.operands[index] = absolute.result
        if combiner.name == "arith.subf":
            addition = arith.AddfOp(combiner.operands[0], combiner.operands[1])
            accumulated.add(addition.result)
            Rewriter.replace_op(combiner, addition)
    return copy


def is_integer_copy(op: Operation) -> bool:
    """Return True if each element of the result of `op` is an element of operand 0."""
    if isinstance(op, LinalgStructuredOperation):
        return (len(op.inputs), len(op.results)) == (1, 1) and all(
            IntegerCast.applies_to(inner) or isinstance(inner, YieldOp) for inner in op.body.ops
        )
    return TensorView.applies_to(op) or IntegerCast.applies_to(op) or isinstance(op, shard.ShardOp)


def classify_integers(value: SSAValue) -> IntegerKind:
    """Classify `value` by the ops between it and the floats that it is computed from."""
    pending, visited, names = [value], {value}, set[str]()
    while pending:
        if isinstance(value := pending.pop(), BlockArgument) or _has_float_elements(value.type):
            continue
        assert isinstance(value.owner, Operation)
        for op in value.owner.walk():
            if (
                isinstance(op, _INDEX_SOURCES)
                or Sorts.applies_to(op)
                or op.has_trait(NumpySemantics, value_if_unregistered=False)
            ):
                return IntegerKind.CATEGORICAL
            if _has_reduction_loop(op) and any(x.name == "arith.select" for x in op.walk()):
                return IntegerKind.CATEGORICAL
            names.add(op.name)
            pending += (operand for operand in op.operands if operand not in visited)
            visited.update(op.operands)
    if names & {"arith.fptosi", "arith.fptoui"} and not names & {"arith.muli", "arith.shli"}:
        return IntegerKind.QUANTIZED
    return IntegerKind.COUNT


class RoundingAnalysis:
    """
    Classifies the ops of `module` by how they are perturbed.

    With `includes_all_ops`, every op that rounds is perturbed. Otherwise, only the ops whose
    results may differ between the sharded and unsharded programs are.
    """

    def __init__(self, module: ModuleOp, includes_all_ops: bool) -> None:
        self.module = module
        self.op_indices = {op: index for index, op in enumerate(module.walk())}
        self.reductions = {op: match for op in self.op_indices if (match := _match_reduction(op))}
        ops = list(self.op_indices if includes_all_ops else self._find_order_dependent_ops())
        self.selections = {
            op: match
            for op in ops
            if (match := _match_selection(op)) and _has_float_elements(op.operands[0].type)
        }
        excluded = {inner for match in self.reductions.values() for inner in match.accumulating_ops}
        excluded.update(inner for op in self.selections for inner in op.walk())
        ops = [op for op in ops if op not in excluded]
        self.selections = {
            op: match
            for op, match in self.selections.items()
            if match.index_result < len(op.results) and any(op.results[match.index_result].uses)
        }
        self.opaque_ops = set(filter(is_opaque, ops))
        self.rounding_ops = {
            op for op in ops if CorrectlyRounded.applies_to(op) or _is_approximated(op)
        }
        self.discontinuous_ops = set(filter(_is_discontinuous, ops))

    @property
    def is_continuous(self) -> bool:
        return not (self.discontinuous_ops or self.selections)

    def _is_noise_source(self, op: Operation) -> bool:
        if op in self.reductions or is_opaque(op) or _is_approximated(op):
            return True
        if _has_reduction_loop(op):
            return any(isinstance(inner, _REORDERABLE_OPS) for inner in op.walk())
        # Data flow through calls and memory is not tracked.
        return isinstance(op, func.CallOp) or any(
            isinstance(type, MemRefType) for type in op.operand_types
        )

    def _find_order_dependent_ops(self) -> Iterator[Operation]:
        """Yield each op that is, or depends on, a reordered sum or an approximated function."""
        functions = [op for op in self.op_indices if isinstance(op, func.FuncOp)]
        callees = {
            op.callee.string_value() for op in self.op_indices if isinstance(op, func.CallOp)
        }
        dependent: set[SSAValue] = set()
        for function in functions:
            if function.sym_name.data in callees or len(function.body.blocks) != 1:
                yield from function.walk()
                continue
            for op in function.body.ops:
                nested = list(op.walk())
                if any(
                    self._is_noise_source(x) or not dependent.isdisjoint(x.operands) for x in nested
                ):
                    dependent.update(op.results)
                    yield from nested
