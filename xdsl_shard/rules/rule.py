"""`Rule`, the description of an op that propagation, partitioning and the search use."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

from xdsl.dialects.builtin import TensorType
from xdsl.ir import Attribute, Operation, Region, SSAValue
from xdsl.rewriter import Rewriter

from xdsl_shard.layout import Layout
from xdsl_shard.layout.boxes import Box
from xdsl_shard.layout.integers import Integer
from xdsl_shard.layout.loop_nest import LoopNest, LoopSplit
from xdsl_shard.rules.builder import ShardBuilder, build_tensor_type
from xdsl_shard.rules.combiners import Combiner
from xdsl_shard.rules.runtime_checks import RuntimeCheck


def is_tensor(value: SSAValue) -> bool:
    return isinstance(value.type, TensorType)


class TensorUse(NamedTuple):
    """A use of a tensor, by an op or by an op nested in its regions."""

    user: Operation
    operand_index: int

    @property
    def value(self) -> SSAValue:
        return self.user.operands[self.operand_index]


def get_tensor_uses(op: Operation) -> tuple[TensorUse, ...]:
    return tuple(TensorUse(op, i) for i, value in enumerate(op.operands) if is_tensor(value))


@dataclass
class LocalOp:
    """The per-device view of `op`: the inputs from which `Rule.localize` emits SPMD code."""

    op: Operation
    rule: Rule
    builder: ShardBuilder
    split: LoopSplit
    operands: Sequence[SSAValue]
    """For each of `rule.operands`, the local tensor with the box that the device reads."""
    operand_layouts: Sequence[Layout]
    result_layouts: Sequence[Layout]
    scalars: dict[SSAValue, SSAValue]
    """Maps each non-tensor value of the global program to its value in the SPMD program."""

    @cached_property
    def loop_ranges(self) -> Box:
        """The global range of each loop that the device executes."""
        return self.compute_box(Layout(self.builder.grid, self.rule.nest.sizes, self.split))

    def compute_box(self, layout: Layout) -> Box:
        """Return the device's box in `layout`, with device-invariant bounds folded."""
        fold = self.builder.fold_index
        return tuple((fold(start), fold(stop)) for start, stop in layout.box(self.builder.device))

    @property
    def shape(self) -> tuple[Integer, ...]:
        """The local shape of the first tensor result."""
        return self.builder.compute_local_shape(self.result_layouts[0])

    def clone_op(self) -> Operation:
        """Return a detached clone of `op` with local operands and local result types."""
        op, layouts = self.op, iter(self.result_layouts)
        clone = op.create(
            operands=[self.scalars.get(value, value) for value in op.operands],
            result_types=[
                build_tensor_type(r.type, next(layouts).local_shape) if is_tensor(r) else r.type
                for r in op.results
            ],
            properties=dict(op.properties),
            attributes=dict(op.attributes),
            regions=[Region() for _ in op.regions],
        )
        for region, cloned_region in zip(op.regions, clone.regions):
            region.clone_into(cloned_region, 0, self.scalars)
        has_nested_uses = any(user is not op for user, _ in self.rule.operands)
        clones = dict(zip(op.walk(), clone.walk())) if has_nested_uses else {op: clone}
        for (user, operand_index), value in zip(self.rule.operands, self.operands):
            clones[user].operands[operand_index] = value
        # A result must have its destination's type, even if its layout has more static sizes.
        for result, destination in zip(clone.results, getattr(clone, "outputs", ())):
            Rewriter.replace_value_with_new_type(result, destination.type)
        return clone


def emit_local_clone(local: LocalOp) -> Sequence[SSAValue]:
    return local.builder.add_op(local.clone_op()).results


class Materialization(Enum):
    """The layouts in which an op is computed."""

    ONCE = auto()
    """In one layout. The result is resharded for users that require another."""
    VIEW = auto()
    """The op only selects or concatenates data, so users read their windows from its operands."""
    PER_USE = auto()
    """The op reads no tensor, so it is rematerialized in the layout that each user requires."""


@dataclass(frozen=True)
class Rule:
    """An op described as a loop nest, with a callback that emits its per-device code."""

    nest: LoopNest
    operands: tuple[TensorUse, ...]
    """The use for each of `nest.operands`. `nest.results` are the op's tensor results."""
    localize: Callable[[LocalOp], Sequence[SSAValue]] = emit_local_clone
    """Emits the per-device code, and returns a local value for each result of the op."""
    materialization: Materialization = Materialization.ONCE
    combiners: tuple[Combiner | None, ...] = ()
    """For each result, the combiner for the partial results of a split reduction."""
    init_operand_indices: tuple[int | None, ...] = ()
    """For each result, the index in `operands` of its reduction's initial value."""
    is_additive: bool = False
    """True if results are sums or differences of operand elements, so partial sums pass through."""
    is_pointwise: bool = False
    """
    True if the op is elementwise, cannot trap and has no linalg.index, so it is valid on halos.
    """
    padding: Attribute | None = None
    """The constant that a padded access reads."""
    runtime_checks: tuple[RuntimeCheck, ...] = ()
    """Checks emitted before the op, in addition to those that its loop sizes match."""
