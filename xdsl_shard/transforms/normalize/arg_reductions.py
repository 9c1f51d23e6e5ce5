"""
Decomposition of argmax and argmin into single-result reductions, each of which can be split.

The original loop selects the first extremum, or the last if its comparison is not strict. If the
value propagates NaN, no element after the first NaN is selected. The decomposition therefore
computes the index of the first NaN, the extremum before it, and the index of that extremum.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import isnan, nan

from xdsl.builder import ImplicitBuilder
from xdsl.dialects import arith, linalg, tensor
from xdsl.dialects.builtin import TensorType, i1
from xdsl.ir import Attribute, Block, Operation, SSAValue
from xdsl.ir.affine import AffineMap
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern

from xdsl_shard.dialects.element_types import get_static_shape
from xdsl_shard.dialects.index_builder import INDEX
from xdsl_shard.dialects.structured import build_generic
from xdsl_shard.rules.combiners import MinMaxPattern, build_constant
from xdsl_shard.rules.generators import get_splat_constant
from xdsl_shard.rules.rule import is_tensor
from xdsl_shard.transforms.normalize.reshapes import copy_location

_NO_INDEX = 2**63 - 1

_MIN_MAX_OPS = {
    ("o", True): (arith.MaximumfOp, arith.MaxnumfOp),
    ("o", False): (arith.MinimumfOp, arith.MinnumfOp),
    ("s", True): (arith.MaxSIOp,),
    ("s", False): (arith.MinSIOp,),
    ("u", True): (arith.MaxUIOp,),
    ("u", False): (arith.MinUIOp,),
}


@dataclass
class ArgReduction:
    op: linalg.ops.GenericOp
    pattern: MinMaxPattern
    loop: int
    value_output_index: int
    """The index of the output that holds the extremum. The other output holds its index."""
    update_op: Operation
    """The op that computes the new extremum."""

    @staticmethod
    def from_generic(op: linalg.ops.GenericOp, value_output_index: int) -> ArgReduction | None:
        block = op.body.block
        assert block.last_op is not None
        order = slice(None, None, -1 if value_output_index else 1)
        (extremum, extremum_index), (value, index) = (
            block.args[1:][order],
            tuple(block.last_op.operands)[order],
        )
        select, update_op = index.owner, value.owner
        if not isinstance(select, arith.SelectOp) or not isinstance(update_op, Operation):
            return None
        if (
            pattern := MinMaxPattern.from_select(select, extremum_index, extremum)
        ) is None or pattern.candidate is not block.args[0]:
            return None
        cast = index_op = (select.rhs if select.lhs is extremum_index else select.lhs).owner
        if isinstance(cast, arith.IndexCastOp):
            index_op = cast.input.owner
        if not isinstance(index_op, linalg.ops.IndexOp):
            return None
        if isinstance(update_op, arith.SelectOp):
            is_consistent = (
                MinMaxPattern.from_select(update_op, extremum, extremum) == pattern
                and pattern.candidate in update_op.operands
            )
        else:
            min_max_ops = _MIN_MAX_OPS[pattern.order, pattern.is_max]
            is_consistent = isinstance(update_op, min_max_ops) and set(update_op.operands) == {
                extremum,
                pattern.candidate,
            }
            if isinstance(update_op, arith.MaxnumfOp | arith.MinnumfOp):
                # Any number replaces an initial NaN, but the index is not updated.
                initial = get_splat_constant(op.outputs[value_output_index])
                is_consistent = (
                    is_consistent and initial is not None and not isnan(initial.value.data)
                )
        _, output_map, other_output_map = (attribute.data for attribute in op.indexing_maps)
        reduced = set(range(output_map.num_dims)) - output_map.used_dims()
        is_supported = (
            output_map == other_output_map
            and reduced == {index_op.dim.value.data}
            and extremum.type != i1
        )
        is_pure = all(x.dialect_name() in ("arith", "linalg") for x in block.ops)
        return (
            ArgReduction(op, pattern, reduced.pop(), value_output_index, update_op)
            if is_consistent and is_supported and is_pure
            else None
        )

    def build_reduction(
        self,
        extra_inputs: Sequence[SSAValue],
        initial_value: float,
        element: Attribute,
        body: Callable[..., SSAValue],
    ) -> SSAValue:
        """
        Build a reduction whose `body` takes the element, its index, the elements of `extra_inputs`
        and the accumulator.
        """
        output = self.op.outputs[0]
        shape = get_static_shape(output.type)
        sizes = [
            tensor.DimOp(output, build_constant(d, INDEX)).result
            for d, n in enumerate(shape)
            if n is None
        ]
        empty = tensor.EmptyOp(sizes, TensorType(element, output.type.get_shape())).tensor  # pyright: ignore[reportAttributeAccessIssue]
        initial = linalg.ops.FillOp(
            [build_constant(initial_value, element)], [empty], [empty.type]
        ).results[0]
        input_map, output_map, _ = (attribute.data for attribute in self.op.indexing_maps)
        return build_generic(
            [self.op.inputs[0], *extra_inputs],
            [initial],
            [input_map, *[output_map] * (len(extra_inputs) + 1)],
            [self.loop],
            lambda x, *rest: [body(x, linalg.ops.IndexOp(self.loop).result, *rest)],
        ).results[0]

    def build_comparison(self, relation: str, a: SSAValue, b: SSAValue) -> SSAValue:
        if self.pattern.order == "o":
            return arith.CmpfOp(a, b, "o" + relation).result
        return arith.CmpiOp(
            a, b, relation if relation == "eq" else self.pattern.order + relation
        ).result

    def build_decomposition(self) -> Sequence[SSAValue]:
        pattern, element = self.pattern, self.pattern.candidate.type
        min_max_op = _MIN_MAX_OPS[pattern.order, pattern.is_max][0]
        index_combiner, no_index = (
            (arith.MinSIOp, _NO_INDEX) if pattern.is_strict else (arith.MaxSIOp, -1)
        )

        def update_nan_index(x: SSAValue, index: SSAValue, first: SSAValue) -> SSAValue:
            candidate_index = arith.SelectOp(
                arith.CmpfOp(x, x, "uno"), index, build_constant(_NO_INDEX, INDEX)
            )
            return arith.MinSIOp(first, candidate_index).result

        stops_at_nan = isinstance(self.update_op, arith.MaximumfOp | arith.MinimumfOp)
        nan_indices = (
            [self.build_reduction([], _NO_INDEX, INDEX, update_nan_index)] if stops_at_nan else []
        )

        def mask_after_nan(
            matches: SSAValue, index: SSAValue, nan_indices: Sequence[SSAValue]
        ) -> SSAValue:
            return (
                arith.AndIOp(matches, arith.CmpiOp(index, nan_indices[0], "slt")).result
                if nan_indices
                else matches
            )

        def update_extremum(x: SSAValue, index: SSAValue, *rest: SSAValue) -> SSAValue:
            is_candidate = mask_after_nan(self.build_comparison("eq", x, x), index, rest[:-1])
            return min_max_op(
                rest[-1],
                arith.SelectOp(is_candidate, x, build_constant(pattern.get_identity(), element)),
            ).result

        def update_extremum_index(
            x: SSAValue, index: SSAValue, extremum: SSAValue, *rest: SSAValue
        ) -> SSAValue:
            is_candidate = mask_after_nan(
                self.build_comparison("eq", x, extremum), index, rest[:-1]
            )
            return index_combiner(
                rest[-1], arith.SelectOp(is_candidate, index, build_constant(no_index, INDEX))
            ).result

        extremum = self.build_reduction(
            nan_indices, pattern.get_identity(), element, update_extremum
        )
        extremum_index = self.build_reduction(
            [extremum, *nan_indices], no_index, INDEX, update_extremum_index
        )
        order = slice(None, None, -1 if self.value_output_index else 1)

        def combine_with_initial(
            extremum: SSAValue, extremum_index: SSAValue, *rest: SSAValue
        ) -> Sequence[SSAValue]:
            value, index = rest[-2:][order]
            exists = arith.CmpiOp(extremum_index, build_constant(no_index, INDEX), "ne")
            relation = "lg"[pattern.is_max] + "et"[pattern.is_strict]
            is_selected = arith.AndIOp(exists, self.build_comparison(relation, extremum, value))
            if index.type != INDEX:
                extremum_index = arith.IndexCastOp(extremum_index, index.type).result
            if nan_indices:
                has_nan = arith.CmpiOp(rest[0], build_constant(_NO_INDEX, INDEX), "ne")
                value = arith.SelectOp(
                    has_nan, build_constant(nan, element), min_max_op(extremum, value)
                ).result
            else:
                value = arith.SelectOp(is_selected, extremum, value).result
            return (value, arith.SelectOp(is_selected, extremum_index, index).result)[order]

        maps = [AffineMap.identity(len(get_static_shape(extremum.type)))] * (4 + len(nan_indices))
        return build_generic(
            [extremum, extremum_index, *nan_indices],
            self.op.outputs,
            maps,
            (),
            combine_with_initial,
        ).results


class DecomposeArgReduction(RewritePattern):
    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter) -> None:
        if not isinstance(op, linalg.ops.GenericOp) or (len(op.inputs), len(op.results)) != (1, 2):
            return
        reduction = ArgReduction.from_generic(op, 0) or ArgReduction.from_generic(op, 1)
        if reduction is None or not is_tensor(op.inputs[0]):
            return
        with ImplicitBuilder(block := Block()):
            results = reduction.build_decomposition()
        rewriter.replace(
            op, copy_location([block.detach_op(new_op) for new_op in list(block.ops)], op), results
        )
