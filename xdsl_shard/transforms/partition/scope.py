"""The builder state for one block of the SPMD program."""

from collections import ChainMap
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from xdsl.dialects import arith, tensor
from xdsl.dialects.builtin import i64
from xdsl.ir import Attribute, Block, Operation, SSAValue
from xdsl.ir.affine import AffineMap

from xdsl_shard.dialects import shard
from xdsl_shard.dialects.index_builder import INDEX
from xdsl_shard.dialects.locations import attach_cause
from xdsl_shard.dialects.structured import build_generic
from xdsl_shard.layout import Layout, Span
from xdsl_shard.layout.integers import Expression, Integer, make_symbol
from xdsl_shard.rules.builder import DeviceCoordinate, ShardBuilder
from xdsl_shard.rules.global_sizes import GlobalDim


class LocalTensor(NamedTuple):
    """The local value of a tensor, and the layout that locates it in the global tensor."""

    local: SSAValue
    layout: Layout


@dataclass(frozen=True)
class _LocalDim:
    local: SSAValue
    dim: int


@dataclass(kw_only=True)
class SpmdScope(ShardBuilder):
    grid_op: shard.GridOp
    global_block: Block
    parent: SpmdScope | None = None
    is_loop: bool = False
    scalars: dict[SSAValue, SSAValue] = field(default_factory=dict)
    tensors: dict[SSAValue, LocalTensor] = field(default_factory=dict)
    copies: ChainMap[Hashable, SSAValue] = field(default_factory=ChainMap[Hashable, SSAValue])
    """The local tensor for each (value, requirement) that this or an enclosing block produced."""
    size_queries: list[Operation] = field(default_factory=list)
    """The all-reduces that compute a global size. They are erased if the size is unused."""

    def create_child(self, global_block: Block, block: Block, is_loop: bool) -> SpmdScope:
        return SpmdScope(
            block.add_op,
            ChainMap({}, self.emitted),
            grid=self.grid,
            grid_op=self.grid_op,
            global_block=global_block,
            parent=self,
            is_loop=is_loop,
            scalars=self.scalars,
            tensors=self.tensors,
            copies=self.copies.new_child(),
            size_queries=self.size_queries,
        )

    def find_hoisting_scope(self, value: SSAValue) -> SpmdScope:
        """
        Return the scope in which to reshard `value`: outside the loops in which it is invariant,
        but not outside a branch.
        """
        defining_block = value.owner if isinstance(value.owner, Block) else value.owner.parent
        scope = self
        while (
            scope.is_loop and scope.global_block is not defining_block and scope.parent is not None
        ):
            scope = scope.parent
        return scope

    def compute_extent(self, span: Span, size: Integer) -> Integer:
        match size:
            case Expression("symbol", (GlobalDim(value, dim),)) if value in self.tensors:
                # The local tensor provides the size without communication.
                local, layout = self.tensors[value]
                if (stored_span := layout.spans[dim]).without_halo() == span.without_halo():
                    return (
                        make_symbol(_LocalDim(local, dim)) - sum(stored_span.halo) + sum(span.halo)
                    )
            case _:
                pass
        return super().compute_extent(span, size)

    def emit_elementwise_map(
        self,
        value: SSAValue,
        shape: tuple[Integer, ...],
        element: Attribute,
        body: Callable[[SSAValue], SSAValue],
    ) -> SSAValue:
        maps = [AffineMap.identity(len(shape))] * 2
        generic = build_generic(
            [value], [self.emit_empty(element, shape)], maps, (), lambda x, _: [body(x)]
        )
        return self.add_op(generic).results[0]

    def _insert_op(self, op: Operation) -> SSAValue:
        return self.add_op(op).results[0]

    def _emit_expression(self, integer: Integer) -> SSAValue:
        if not isinstance(integer, Expression) or integer.operator != "symbol":
            return super()._emit_expression(integer)
        match integer.operands[0]:
            case DeviceCoordinate(axis):
                return self._insert_op(shard.ProcessMultiIndexOp(self.grid_op, [axis]))
            case (str(), int(axis)):
                return self._insert_op(shard.GridShapeOp(self.grid_op, [axis]))
            case _LocalDim(local, dim):
                return self._insert_op(tensor.DimOp(local, self.emit_index(dim)))
            case GlobalDim(value, dim):
                return self._emit_global_size(self.tensors[value].layout, dim)
            case value:
                return super()._emit_expression(make_symbol(self.scalars[value]))

    def _emit_global_size(self, layout: Layout, dim: int) -> SSAValue:
        span = layout.spans[dim]
        if span.bounds is not None:
            return self.emit_index(span.bounds[-1][1])
        size = self.emit_index(self.compute_extent(span.without_halo(), layout.shape[dim]))
        if not span.axes:
            return size
        size_tensor = self._insert_op(
            tensor.FromElementsOp(self._insert_op(arith.IndexCastOp(size, i64)))
        )
        total = self.add_op(shard.AllReduceOp(size_tensor, self.grid_op, span.axes))
        total.location = attach_cause(
            self.location, "it needs the global size of a split `?` dimension"
        )
        self.size_queries.append(total)
        scalar = self._insert_op(tensor.ExtractOp(total.results[0], [self.emit_index(0)], i64))
        return self._insert_op(arith.IndexCastOp(scalar, INDEX))
