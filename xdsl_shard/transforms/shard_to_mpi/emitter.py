"""Emit lowered ops, either before the op being replaced or once in the function's prologue."""

from collections import ChainMap
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

from xdsl.dialects import arith, cf, memref, mpi, tensor
from xdsl.dialects.builtin import IntegerAttr, MemRefType, ModuleOp
from xdsl.dialects.dlti import DLTIEntryMap
from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from xdsl_shard.dialects import shard
from xdsl_shard.dialects.element_types import get_static_shape
from xdsl_shard.dialects.index_builder import INDEX, IndexBuilder
from xdsl_shard.dialects.locations import describe_op
from xdsl_shard.dialects.mpi import LOWERED_FROM_ATTR, CommCreateGroupOp, SubarraysOp, YieldOp
from xdsl_shard.errors import InputError
from xdsl_shard.layout import Axes, Device, Grid
from xdsl_shard.layout.boxes import Box, get_box_shape
from xdsl_shard.layout.integers import (
    Expression,
    Integer,
    are_static,
    clamp,
    make_symbol,
    maximum,
    minimum,
)

PEER = make_symbol("peer")
"""In the boxes passed to `MpiEmitter.emit_subarrays`, the loop variable over group positions."""


@dataclass(frozen=True)
class _TableLookup:
    table: SSAValue
    indices: tuple[Integer, ...]


def build_table_lookup(table: SSAValue, *indices: Integer) -> Integer:
    """Return the symbolic integer `table[indices]`, where `table` is a tensor of indices."""
    return make_symbol(_TableLookup(table, indices))


def compute_distance(a: Integer, b: Integer) -> Integer:
    return maximum(a - b, b - a)


def compute_not_equal(a: Integer, b: Integer) -> Integer:
    """Return 1 if `a != b`, else 0, as a symbolic integer."""
    return minimum(compute_distance(a, b), 1)


class MpiEmitter(IndexBuilder):
    """Emits ops and index expressions at one insertion point, with the location of `origin`."""

    def __init__(self, point: InsertPoint, origin: Operation, prologue: Prologue):
        super().__init__(self.insert_op)
        self.point, self.origin, self.prologue = point, origin, prologue

    def insert_op(self, op: Operation) -> Sequence[SSAValue]:
        for inner in op.walk():
            inner.location = self.origin.location
        if (label := self.origin.attributes.get(LOWERED_FROM_ATTR)) and op.dialect_name() == "mpi":
            op.attributes[LOWERED_FROM_ATTR] = label
        Rewriter.insert_op(op, self.point)
        return op.results

    def _emit_expression(self, integer: Integer) -> SSAValue:
        match integer:
            case Expression("symbol", (_TableLookup(table, indices),)):
                return self.insert_op(tensor.ExtractOp(table, self.emit_indices(indices), INDEX))[0]
            case _:
                return super()._emit_expression(integer)

    def emit_indices(self, integers: Sequence[Integer]) -> list[SSAValue]:
        return [self.emit_index(integer) for integer in integers]

    def create_error(self, cause: str) -> InputError:
        return InputError(f"{describe_op(self.origin)}: {cause}")

    def require_equal(self, a: Integer, b: Integer, message: str) -> None:
        """Require `a == b`: raise `InputError` if both are static, else emit a run-time assert."""
        if a == b:
            return
        if are_static(a, b):
            raise self.create_error(message)
        (equal,) = self.insert_op(arith.CmpiOp(self.emit_index(a), self.emit_index(b), "eq"))
        self.insert_op(cf.AssertOp(equal, message))

    def require_in_bounds(self, coordinates: Device, sizes: Sequence[Integer], name: str) -> None:
        for index, size in zip(coordinates, sizes):
            self.require_equal(clamp(index, 0, size - 1), index, f"the {name} is out of bounds")

    def emit_shape(self, value: SSAValue) -> tuple[Integer, ...]:
        dim_op = memref.DimOp if isinstance(value.type, MemRefType) else tensor.DimOp
        return tuple(
            make_symbol(self.insert_op(dim_op(value, self.emit_index(dim)))[0])
            if size is None
            else size
            for dim, size in enumerate(get_static_shape(value.type))
        )

    def create_loop_emitter(self, body: Block) -> MpiEmitter:
        """Return an emitter for the loop `body`, in which `PEER` is the induction variable."""
        inner = MpiEmitter(InsertPoint.at_end(body), self.origin, self.prologue)
        inner.emitted = ChainMap({PEER: body.args[0]}, self.emitted)
        return inner

    def emit_subarrays(
        self, count: Integer, boxes: Sequence[Box], rank: Integer = PEER
    ) -> SSAValue:
        """
        Emit `mpi.subarrays`, which lists `boxes` for `rank` for each `PEER` in `range(count)`.
        """
        fields = tuple(
            field
            for box in boxes
            if 0 not in (shape := get_box_shape(box))
            for field in (rank, *(start for start, _ in box), *shape)
        )
        dim_count = len(boxes[0])

        def build(emitter: MpiEmitter) -> SSAValue:
            trip_count, body = emitter.emit_index(count), Block(arg_types=[INDEX])
            inner = emitter.create_loop_emitter(body)
            inner.insert_op(YieldOp(inner.emit_indices(fields)))
            return emitter.insert_op(SubarraysOp(trip_count, dim_count, body))[0]

        key = ("subarrays", count, dim_count, fields)
        return (
            self.prologue.get_or_emit(key, build) if self.prologue.can_compute(key) else build(self)
        )

    def get_group(self, op: shard.GridUserOp, axes: Axes = ()) -> SymbolicDeviceGroup:
        """Return the current device's group along `axes` of the grid of `op`."""
        grid = self.prologue.get_grid(op)
        return SymbolicDeviceGroup(grid, grid.device(self.prologue.rank), axes, self.prologue)


@dataclass(frozen=True)
class SymbolicDeviceGroup:
    """The group of devices along `axes` that contains the current `device`."""

    grid: Grid
    device: Device
    axes: Axes
    prologue: Prologue

    @property
    def size(self) -> Integer:
        return self.grid.group_size(self.axes)

    @property
    def position(self) -> Integer:
        return self.grid.get_position(self.device, self.axes)

    @property
    def is_world(self) -> bool:
        """True if the group contains every device, in rank order."""
        spanning = [axis for axis, size in enumerate(self.grid.shape) if size != 1]
        return [axis for axis in self.axes if axis in spanning] == spanning

    def replace_axes(self, axes: Axes) -> SymbolicDeviceGroup:
        return replace(self, axes=axes)

    def get_communicator(self) -> SSAValue:
        """Return the group's communicator, which is created once in the prologue."""

        def build(emitter: MpiEmitter) -> SSAValue:
            first_rank = self.grid.get_linear_index(self.grid.get_peer(self.device, self.axes, 0))
            sizes = [self.grid.shape[axis] for axis in self.axes]
            strides = [prod(self.grid.shape[axis + 1 :]) for axis in self.axes]
            group = CommCreateGroupOp(
                emitter.emit_index(first_rank),
                emitter.emit_indices(sizes),
                emitter.emit_indices(strides),
            )
            return emitter.insert_op(group)[0]

        return self.prologue.get_or_emit(("comm", self.grid, self.axes), build)


class Prologue:
    """The start of a function, which holds the ops that depend only on the rank and the grid."""

    def __init__(self, block: Block, origin: Operation):
        self._end = arith.ConstantOp(IntegerAttr(0, INDEX))
        Rewriter.insert_op(self._end, InsertPoint.at_start(block))
        self.emitter = MpiEmitter(InsertPoint.before(self._end), origin, self)
        self._value_cache: dict[Hashable, SSAValue] = {}
        self._grids: dict[Grid, Grid] = {}
        self._computable: dict[Expression, bool] = {PEER: True}

    def finalize(self) -> None:
        Rewriter.erase_op(self._end)

    def get_or_emit(self, key: Hashable, build: Callable[[MpiEmitter], SSAValue]) -> SSAValue:
        """Return the value cached for `key`. On first use, emit it in the prologue with `build`."""
        if (value := self._value_cache.get(key)) is None:
            value = self._value_cache[key] = build(self.emitter)
        return value

    def can_compute(self, expression: object) -> bool:
        """
        Return whether `expression`, or a nested tuple of them, can be emitted in the prologue.
        """
        if isinstance(expression, tuple):
            return all(map(self.can_compute, expression))
        if not isinstance(expression, Expression):
            return True
        if (is_computable := self._computable.get(expression)) is None:
            is_computable = expression.operator != "symbol" and self.can_compute(
                expression.operands
            )
            self._computable[expression] = is_computable
        return is_computable

    @cached_property
    def rank(self) -> Integer:
        declared = self._find_dlti_entry("MPI:comm_world_rank")
        return self._emit_query(mpi.CommRankOp()) if declared is None else declared

    @cached_property
    def _world_size(self) -> Integer:
        declared = self._find_dlti_entry("MPI:comm_world_size")
        return self._emit_query(mpi.CommSizeOp()) if declared is None else declared

    def get_grid(self, op: shard.GridUserOp) -> Grid:
        """Return the grid of `op`, checked against the world size, which determines a `?` axis."""
        declared = shard.grid_of(op).grid
        if declared not in self._grids:
            self._grids[declared] = self._resolve_grid(declared)
        return self._grids[declared]

    def _resolve_grid(self, declared: Grid) -> Grid:
        static_sizes = [size for size in declared.shape if are_static(size)]
        if len(static_sizes) < len(declared.shape) - 1:
            raise self.emitter.create_error(
                f"@{declared.name} has several `?` axes, but only one can be inferred from the "
                "number of ranks; specify the sizes of the others"
            )
        shape = tuple(
            n if are_static(n) else self._world_size // prod(static_sizes) for n in declared.shape
        )
        grid, rank = replace(declared, shape=shape), self._find_dlti_entry("MPI:comm_world_rank")
        if rank is None or not are_static(grid.size):
            sizes = "x".join(str(size) if are_static(size) else "?" for size in declared.shape)
            message = f"the number of ranks does not fit @{grid.name}, of shape {sizes}"
            self.emitter.require_equal(self._world_size, grid.size, message)
        elif not 0 <= rank < grid.size:
            raise self.emitter.create_error(f"mpi.dlti names rank {rank}, which @{grid.name} lacks")
        return grid

    def _emit_query(self, query: Operation) -> Integer:
        result = make_symbol(self.emitter.emit_index(make_symbol(self.emitter.insert_op(query)[0])))
        self._computable[result] = True
        return result

    def _find_dlti_entry(self, key: str) -> int | None:
        """
        Return the entry `key` of `mpi.dlti` in the nearest enclosing module that has it, or None.
        """
        scope = self._end.parent_op()
        while scope is not None:
            entries = scope.attributes.get("mpi.dlti") if isinstance(scope, ModuleOp) else None
            for item in entries.entries if isinstance(entries, DLTIEntryMap) else ():
                if getattr(item.key, "data", None) != key:
                    continue
                value = item.value.value if isinstance(item.value, IntegerAttr) else item.value
                if not isinstance(value := getattr(value, "data", None), int):
                    raise self.emitter.create_error(f"{key} in mpi.dlti must be an integer")
                return value
            scope = scope.parent_op()
        return None
