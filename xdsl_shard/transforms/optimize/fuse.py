"""
Fusion of elementwise producers into elementwise and reduction consumers.

Consumers are visited in reverse order. Each collects all its fusible producers, and the group
becomes one `linalg.generic` over the consumer's loops. A producer with later users becomes an extra
result, so nothing is recomputed.
"""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache

from xdsl.context import Context
from xdsl.dialects import arith
from xdsl.dialects.builtin import AffineMapAttr, IndexType, IntegerAttr, ModuleOp, f32
from xdsl.dialects.linalg.abstract_ops import LinalgStructuredOperation
from xdsl.dialects.linalg.attrs import IteratorType
from xdsl.dialects.linalg.ops import GenericOp, IndexOp, YieldOp
from xdsl.ir import Block, Operation, OpResult, Region, SSAValue
from xdsl.ir.affine import AffineConstantExpr, AffineDimExpr, AffineExpr, AffineMap
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from xdsl_shard.analysis.blocks import walk_control_flow_blocks
from xdsl_shard.analysis.effects import is_tensor_linalg
from xdsl_shard.dialects.element_types import (
    get_element_type,
    get_static_shape,
    is_narrow_float_type,
)

LoopIndices = tuple[int | None, ...]
"""For each dimension, the loop that indexes it, or None where the index is 0."""

_MAX_FUSED_OPS = 128
"""The op limit per fused kernel, because LLVM's compile time is superlinear in kernel size."""


@dataclass(eq=False)
class _FusionNode:
    """A linalg op that is a candidate for fusion."""

    op: LinalgStructuredOperation
    op_index: int
    accesses: list[LoopIndices]
    loop_count: int
    input_count: int
    is_producer: bool

    @staticmethod
    def from_op(op: Operation, op_index: int) -> _FusionNode | None:
        if not is_tensor_linalg(op):
            return None
        maps = [attribute.data for attribute in op.get_indexing_maps()]
        zero = AffineConstantExpr(0)
        if not all(isinstance(e, AffineDimExpr) or e == zero for m in maps for e in m.results):
            return None
        accesses = [
            tuple(e.position if isinstance(e, AffineDimExpr) else None for e in m.results)
            for m in maps
        ]
        input_count, loop_count = len(op.inputs), maps[0].num_dims
        has_reduction = any(
            iterator_type.data != IteratorType.PARALLEL for iterator_type in op.get_iterator_types()
        )
        if has_reduction and len(set(accesses[:input_count])) > 1:
            return None  # A contraction is faster unfused, in BLAS.
        is_producer = not has_reduction and all(
            len(access) == loop_count and set(access) == set(range(loop_count))
            for access in accesses[input_count:]
        )
        return _FusionNode(op, op_index, accesses, loop_count, input_count, is_producer)

    @property
    def is_view_like(self) -> bool:
        """
        True for a fill, broadcast or transpose, which is free to repeat and is a view if unfused.
        """
        return self.op.body.block.first_op is self.op.body.block.last_op

    @property
    def has_narrow_accumulator(self) -> bool:
        accumulators = self.op.body.block.args[self.input_count :]
        return not self.is_producer and any(
            value.first_use is not None and is_narrow_float_type(value.type)
            for value in accumulators
        )

    def reads_operand(self, index: int) -> bool:
        return self.op.body.block.args[index].first_use is not None


@dataclass
class _FusionGroup:
    root: _FusionNode
    nodes: dict[Operation, _FusionNode]
    op_indices: dict[Operation, int]
    members: dict[Operation, LoopIndices] = field(default_factory=dict)
    """The root loop that each loop of a member maps to. Consumers precede producers."""
    escaping_results: list[OpResult] = field(default_factory=list)

    def collect_producers(self) -> None:
        worklist = [(-self.root.op_index, self.root.op)]
        visited: set[Operation] = {self.root.op}
        while worklist and len(self.members) < _MAX_FUSED_OPS:
            node = self.nodes[heapq.heappop(worklist)[1]]
            if node is self.root:
                self.members[node.op] = tuple(range(node.loop_count))
            elif not self._try_add_producer(node):
                continue
            for value in node.op.operands:
                producer = self.nodes.get(value.op) if isinstance(value, OpResult) else None
                if producer and producer.is_producer and producer.op not in visited:
                    visited.add(producer.op)
                    heapq.heappush(worklist, (-producer.op_index, producer.op))

    def _get_root_access(self, op: Operation, index: int) -> LoopIndices:
        """Return the root loops that index operand `index` of the member `op`."""
        loops = self.members[op]
        return tuple(None if n is None else loops[n] for n in self.nodes[op].accesses[index])

    def _try_add_producer(self, node: _FusionNode) -> bool:
        """
        Add `node` if the group reads it with a single access and all other users follow the root.
        """
        candidates: set[LoopIndices] = set()
        escaping: dict[OpResult, None] = {}
        for result in node.op.results:
            written = node.accesses[node.input_count + result.index]
            for use in result.uses:
                user = use.operation
                if user in self.members:
                    if use.index >= self.nodes[user].input_count:
                        return False
                    read = self._get_root_access(user, use.index)
                    if not self._is_one_to_one(read, result) and not node.is_view_like:
                        return False
                    candidates.add(tuple(read[written.index(n)] for n in range(len(written))))
                elif self._is_after_root(user) and not node.is_view_like:
                    escaping[result] = None
                else:
                    return False
        if len(candidates) != 1:
            return False
        self.members[node.op] = candidates.pop()
        self.escaping_results += escaping
        return True

    def _is_after_root(self, user: Operation | None) -> bool:
        while user is not None and user not in self.op_indices:
            user = user.parent_op()
        return user is not None and self.op_indices[user] > self.root.op_index

    def _is_one_to_one(self, access: LoopIndices, value: SSAValue) -> bool:
        """Return whether the root's loops visit each element of `value` exactly once."""
        loops = [n for n in access if n is not None]
        sizes = get_static_shape(value.type)
        return (
            len(set(loops)) == len(loops)
            and all(size == 1 for n, size in zip(access, sizes) if n is None)
            and all(n in loops or self._is_unit_loop(n) for n in range(self.root.loop_count))
        )

    def _is_unit_loop(self, loop: int) -> bool:
        return any(
            loop in access and get_static_shape(value.type)[access.index(loop)] == 1
            for value, access in zip(self.root.op.operands, self.root.accesses)
        )

    def _get_output_operand(self, result: OpResult) -> tuple[SSAValue, LoopIndices]:
        index = self.nodes[result.op].input_count + result.index
        return result.op.operands[index], self._get_root_access(result.op, index)

    def _collect_inputs(
        self, outputs: list[tuple[SSAValue, LoopIndices]]
    ) -> list[tuple[SSAValue, LoopIndices]]:
        """
        Return the external values that the members read, and those that only define a loop bound.
        """
        read: dict[tuple[SSAValue, LoopIndices], None] = {}
        unread: list[tuple[SSAValue, LoopIndices]] = []
        for op in reversed(self.members):
            node = self.nodes[op]
            operands = op.operands[: node.input_count] if node is self.root else op.operands
            for index, value in enumerate(operands):
                if value.owner in self.members:
                    continue
                if node.reads_operand(index):
                    read[value, self._get_root_access(op, index)] = None
                else:
                    unread.append((value, self._get_root_access(op, index)))
        bounded = {None}.union(*(access for _, access in (*read, *outputs)))
        for value, access in unread:
            if not bounded.issuperset(access):
                bounded.update(access)
                read[value, access] = None
        return list(read)

    def build_fused_op(self) -> GenericOp:
        """Replace the members with one `linalg.generic` that contains their bodies."""
        root = self.root.op
        results = [*root.results, *self.escaping_results]
        outputs = [self._get_output_operand(result) for result in results]
        inputs = self._collect_inputs(outputs)
        block = Block(arg_types=[get_element_type(v.type) for v, _ in inputs + outputs])
        arguments = dict(zip(inputs, block.args))
        elements: dict[SSAValue, SSAValue] = {}
        for op in reversed(self.members):
            node = self.nodes[op]
            for index, (value, old) in enumerate(zip(op.operands, node.op.body.block.args)):
                if not node.reads_operand(index):
                    continue
                if op is root and index >= node.input_count:
                    new = block.args[len(inputs) + index - node.input_count]
                else:
                    new = elements.get(value) or arguments[value, self._get_root_access(op, index)]
                old.replace_all_uses_with(new)
            yielded = _splice_body(node.op, self.members[op], block)
            if op is not root and self.root.has_narrow_accumulator:
                yielded = [_preserve_rounding(value, block) for value in yielded]
            elements.update(zip(op.results, yielded))
        block.add_op(YieldOp(*(elements[result] for result in results)))
        fused = GenericOp(
            [value for value, _ in inputs],
            [value for value, _ in outputs],
            Region(block),
            [_build_indexing_map(self.root.loop_count, access) for _, access in inputs + outputs],
            root.get_iterator_types(),
            [result.type for result in results],
        )
        fused.location = root.location
        Rewriter.insert_op(fused, InsertPoint.before(root))
        for old, new in zip(results, fused.results):
            old.replace_all_uses_with(new)
        for op in self.members:
            Rewriter.erase_op(op)
        return fused


@cache
def _build_indexing_map(loop_count: int, access: LoopIndices) -> AffineMapAttr:
    results = (AffineExpr.constant(0) if n is None else AffineExpr.dimension(n) for n in access)
    return AffineMapAttr(AffineMap(loop_count, 0, tuple(results)))


def _splice_body(
    op: LinalgStructuredOperation, loops: LoopIndices, block: Block
) -> Sequence[SSAValue]:
    """Append the body of `op` to `block`, remapped to `loops`, and return the yielded values."""
    for index_op in [inner for inner in op.body.walk() if isinstance(inner, IndexOp)]:
        loop = loops[index_op.dim.value.data]
        new = arith.ConstantOp(IntegerAttr(0, IndexType())) if loop is None else IndexOp(loop)
        Rewriter.replace_op(index_op, new)
    *body, terminator = op.body.block.ops
    for inner in body:
        inner.detach()
    block.add_ops(body)
    return terminator.operands


def _preserve_rounding(value: SSAValue, block: Block) -> SSAValue:
    """
    Round an f16 or bf16 product explicitly, because a sum in the same body reads it unrounded.
    """
    if not (isinstance(value.owner, arith.MulfOp) and is_narrow_float_type(value.type)):
        return value
    block.add_op(extended := arith.ExtFOp(value, f32))
    block.add_op(rounded := arith.TruncFOp(extended, get_element_type(value.type)))
    return rounded.result


def _fuse_block(block: Block) -> None:
    op_indices = {op: op_index for op_index, op in enumerate(block.ops)}
    nodes = {
        op: node
        for op, op_index in op_indices.items()
        if (node := _FusionNode.from_op(op, op_index))
    }
    for root in reversed(nodes.values()):
        if root.op.parent is None:
            continue
        group = _FusionGroup(root, nodes, op_indices)
        group.collect_producers()
        if len(group.members) > 1:
            op_indices[group.build_fused_op()] = root.op_index


@dataclass(frozen=True)
class FusePass(ModulePass):
    """Fuses elementwise ops, broadcasts and fills into elementwise ops and reductions."""

    name = "shard-fuse"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for block in list(walk_control_flow_blocks(op)):
            _fuse_block(block)
