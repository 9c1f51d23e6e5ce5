"""Shardings, and the ops that attach them to tensors or query them."""

from abc import ABC
from collections.abc import Sequence
from itertools import islice, pairwise
from typing import ClassVar

from xdsl.dialects import arith
from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    I64,
    ArrayAttr,
    DenseArrayBase,
    IndexType,
    TensorType,
    UnitAttr,
    i64,
)
from xdsl.dialects.shard import ShardAxesArrayAttr, ShardingType
from xdsl.dialects.utils import DynamicIndexList
from xdsl.ir import SSAValue
from xdsl.irdl import (
    AttrSizedOperandSegments,
    IRDLOperation,
    VarConstraint,
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    result_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.traits import Pure
from xdsl.utils.exceptions import VerifyException

from xdsl_shard.dialects.element_types import get_static_shape
from xdsl_shard.dialects.index_builder import INDEX, IndexBuilder, fill_dynamic_entries, to_integer
from xdsl_shard.dialects.shard.grid import (
    GridOp,
    GridUserOp,
    build_axes_attr,
    grid_of,
    split_index_list,
    verify_axes,
    verify_index_list,
    verify_result_count,
)
from xdsl_shard.dialects.shard.traits import AnnotationEffect, HasShardPatterns
from xdsl_shard.errors import InputError
from xdsl_shard.layout import REPLICATED, Axes, Grid, Layout, Span
from xdsl_shard.layout.integers import Expression, Integer, are_static

EMPTY_I64_ARRAY = DenseArrayBase.from_list(i64, [])


def build_split_axes_attr(split_axes: Sequence[Sequence[int]]) -> ShardAxesArrayAttr:
    # MLIR cannot parse an empty outer list.
    return ShardAxesArrayAttr(ArrayAttr(map(build_axes_attr, split_axes or [()])))


def emit_i64_entry(integer: Integer, index_builder: IndexBuilder) -> int | SSAValue:
    """Return `integer` as an int, or as an `i64` SSA value, for a list of halo sizes or offsets."""
    match integer:
        case Expression("symbol", (SSAValue() as value,)) if value.type == i64:
            return value
        case Expression():
            index_builder.insert(cast := arith.IndexCastOp(index_builder.emit_index(integer), i64))
            return cast.result
        case _:
            return int(integer)


def compute_shard_offsets(span: Span, grid: Grid, size: Integer) -> tuple[Integer, ...]:
    """Return the start of the core at each position along `span`, then the end of the last."""
    cores = [
        span.get_core_interval(grid, size, position)
        for position in range(grid.group_size(span.axes))
    ]
    return (*(start for start, _ in cores), cores[-1][1])


class SplitAxesOp(GridUserOp, ABC):
    """An op that lists grid axes for each leading dimension, and halos for each split one."""

    split_axes = prop_def(ShardAxesArrayAttr)
    static_halo_sizes = prop_def(DenseArrayBase[I64], default_value=EMPTY_I64_ARRAY)

    custom_directives = (DynamicIndexList,)

    @property
    def axes_by_dim(self) -> tuple[Axes, ...]:
        return tuple(tuple(axes.get_values()) for axes in self.split_axes.axes)

    def build_spans(self, rank: int, halo_values: Sequence[Integer]) -> tuple[Span, ...]:
        """Return `rank` spans with their axes and halos. `halo_values` are the dynamic widths."""
        sizes = iter(fill_dynamic_entries(self.static_halo_sizes.get_values(), halo_values))
        spans = [
            Span(axes, None, (next(sizes, 0), next(sizes, 0))) if axes else REPLICATED
            for axes in self.axes_by_dim[:rank]
        ]
        return (*spans, *[REPLICATED] * (rank - len(spans)))

    def verify_axes_and_halos(self, dynamic_halo_sizes: Sequence[SSAValue]) -> None:
        """
        Verify the properties of `split_axes` and the halo sizes that do not depend on the grid.
        """
        used_axes = [axis for axes in self.axes_by_dim for axis in axes]
        if any(axis < 0 for axis in used_axes):
            raise VerifyException("grid axis is expected to be non-negative")
        if len(set(used_axes)) != len(used_axes):
            raise VerifyException("grid axis duplicated")
        halos = self.static_halo_sizes.get_values()
        if halos and len(halos) != 2 * sum(map(bool, self.axes_by_dim)):
            raise VerifyException("halo sizes must be specified for all split axes.")
        if any(size < 0 and size != DYNAMIC_INDEX for size in halos):
            raise VerifyException("halo sizes must be non-negative")
        verify_index_list("halo size", halos, dynamic_halo_sizes)

    def get_verified_grid(self) -> Grid:
        """Return the op's grid, after verifying that it has every axis in `split_axes`."""
        grid = grid_of(self).grid
        verify_axes([axis for axes in self.axes_by_dim for axis in axes], grid)
        return grid

    def verify_rank(self, rank: int) -> None:
        for dim, axes in enumerate(self.axes_by_dim[rank:], rank):
            if axes:
                raise VerifyException(
                    f"split_axes has more split dimensions than the tensor: dimension {dim} "
                    f"is out of bounds for a tensor of rank {rank}"
                )


@irdl_op_definition
class ShardingOp(SplitAxesOp):
    """A tensor's sharding: grid axes for each dimension, and either halos or shard offsets."""

    name = "shard.sharding"

    static_sharded_dims_offsets = prop_def(DenseArrayBase[I64], default_value=EMPTY_I64_ARRAY)
    dynamic_sharded_dims_offsets = var_operand_def(i64)
    dynamic_halo_sizes = var_operand_def(i64)
    result = result_def(ShardingType)

    irdl_options = (AttrSizedOperandSegments(),)

    traits = traits_def(Pure(), HasShardPatterns())

    assembly_format = (
        "$grid `split_axes` `=` $split_axes "
        "(`halo_sizes` `=` custom<DynamicIndexList>($dynamic_halo_sizes, $static_halo_sizes)^)? "
        "(`sharded_dims_offsets` `=` custom<DynamicIndexList>"
        "($dynamic_sharded_dims_offsets, $static_sharded_dims_offsets)^)? "
        "attr-dict `:` type($result)"
    )

    def __init__(
        self,
        grid: GridOp,
        split_axes: Sequence[Sequence[int]],
        halo_sizes: Sequence[int | SSAValue] = (),
        offsets: Sequence[int | SSAValue] = (),
    ):
        static_halos, dynamic_halos = split_index_list(halo_sizes)
        static_offsets, dynamic_offsets = split_index_list(offsets)
        super().__init__(
            operands=[dynamic_offsets, dynamic_halos],
            properties={
                "grid": grid.reference,
                "split_axes": build_split_axes_attr(split_axes),
                "static_halo_sizes": static_halos,
                "static_sharded_dims_offsets": static_offsets,
            },
            result_types=[ShardingType()],
        )

    @staticmethod
    def from_layout(layout: Layout, index_builder: IndexBuilder) -> ShardingOp:
        """
        Return a detached op for `layout`. If any split dimension has explicit offsets, all do.
        """
        split_dims = [(span, size) for span, size in zip(layout.spans, layout.shape) if span.axes]
        halos: list[Integer] = []
        offsets: list[Integer] = []
        if layout.has_halo:
            halos = [width for span, _ in split_dims for width in span.halo]
        if any(span.bounds is not None for span, _ in split_dims):
            offsets = [
                offset
                for span, size in split_dims
                for offset in compute_shard_offsets(span, layout.grid, size)
            ]
        if halos and offsets:
            raise InputError("shard.sharding: halo sizes and shard offsets are mutually exclusive")
        split_axes = [span.axes for span in layout.spans]
        while split_axes and not split_axes[-1]:
            split_axes.pop()
        return ShardingOp(
            GridOp.from_grid(layout.grid),
            split_axes,
            [emit_i64_entry(width, index_builder) for width in halos],
            [emit_i64_entry(offset, index_builder) for offset in offsets],
        )

    def get_shard_offsets(
        self, grid: Grid, values: Sequence[Integer] | None = None
    ) -> dict[int, tuple[Integer, ...]]:
        """
        Return the explicit shard offsets by dimension. Operands are `values`, or else symbols.
        """
        if not self.static_sharded_dims_offsets:
            return {}
        values = [to_integer(value) for value in self.operands] if values is None else values
        offsets = iter(fill_dynamic_entries(self.static_sharded_dims_offsets.get_values(), values))
        return {
            dim: tuple(islice(offsets, grid.group_size(axes) + 1))
            for dim, axes in enumerate(self.axes_by_dim)
            if axes
        }

    def get_layout(
        self,
        shape: Sequence[Integer],
        values: Sequence[Integer] | None = None,
        grid: Grid | None = None,
    ) -> Layout:
        """
        Return the layout of a tensor of global `shape`. Operands are `values`, or else symbols.

        Offsets that match the block rule are omitted, so that equal layouts compare equal.
        """
        grid = grid or grid_of(self).grid
        values = [to_integer(value) for value in self.operands] if values is None else values
        halo_values = values[len(self.dynamic_sharded_dims_offsets) :]
        spans = list(self.build_spans(len(shape), halo_values))
        for dim, offsets in self.get_shard_offsets(grid, values).items():
            if not (
                isinstance(shape[dim], int)
                and offsets == compute_shard_offsets(spans[dim], grid, shape[dim])
            ):
                spans[dim] = Span.from_offsets(spans[dim].axes, offsets)
        return Layout(grid, tuple(shape), tuple(spans))

    def verify_(self) -> None:
        offsets = self.static_sharded_dims_offsets.get_values()
        if offsets and self.static_halo_sizes:
            raise VerifyException("halo sizes and shard offsets are mutually exclusive")
        self.verify_axes_and_halos(self.dynamic_halo_sizes)
        verify_index_list("offset", offsets, self.dynamic_sharded_dims_offsets)
        grid = self.get_verified_grid()
        if not offsets:
            return
        if not are_static(*grid.shape):
            raise VerifyException(
                "sharded dims offsets are not allowed for device grids with dynamic shape."
            )
        for dim_offsets in self.get_shard_offsets(grid).values():
            if any(a > b for a, b in pairwise(filter(are_static, dim_offsets))):
                raise VerifyException("sharded dims offsets must be non-decreasing.")
        expected = sum(grid.group_size(axes) + 1 for axes in self.axes_by_dim if axes)
        if len(offsets) != expected:
            raise VerifyException(
                f"sharded dims offsets has wrong size. Expected {expected}, but got {len(offsets)}."
            )

    def verify_tensor_shape(self, shape: Sequence[int | None]) -> None:
        """Verify that this sharding is valid for a tensor of `shape`."""
        self.verify_rank(len(shape))
        if not self.static_sharded_dims_offsets:
            return
        for dim, (first, *_, last) in self.get_shard_offsets(grid_of(self).grid).items():
            size = shape[dim]
            if (are_static(first) and first != 0) or (
                are_static(last) and size not in (None, last)
            ):
                raise VerifyException(
                    f"sharded dims offsets do not cover dimension {dim}: they must run "
                    f"from 0 to {'its size' if size is None else size}"
                )


@irdl_op_definition
class ShardOp(IRDLOperation):
    """Annotates a tensor with a sharding, at its definition or for the users of the result."""

    name = "shard.shard"

    T: ClassVar = VarConstraint("T", TensorType.constr())

    src = operand_def(T)
    sharding = operand_def(ShardingType)
    annotate_for_users = opt_prop_def(UnitAttr)
    result = result_def(T)

    traits = traits_def(AnnotationEffect(), HasShardPatterns())

    assembly_format = (
        "$src `to` $sharding (`annotate_for_users` $annotate_for_users^)? "
        "attr-dict `:` type($result)"
    )

    def __init__(
        self, value: SSAValue, sharding: SSAValue | ShardingOp, annotate_for_users: bool = False
    ):
        super().__init__(
            operands=[value, sharding],
            properties={"annotate_for_users": UnitAttr() if annotate_for_users else None},
            result_types=[value.type],
        )

    @property
    def for_users(self) -> bool:
        return self.annotate_for_users is not None

    def verify_(self) -> None:
        if isinstance(sharding := self.sharding.owner, ShardingOp):
            sharding.verify_tensor_shape(get_static_shape(self.src.type))


@irdl_op_definition
class GetShardingOp(IRDLOperation):
    """The sharding of a tensor."""

    name = "shard.get_sharding"

    source = operand_def(TensorType)
    result = result_def(ShardingType)

    traits = traits_def(Pure())

    assembly_format = "$source attr-dict `:` type($source) `->` type($result)"

    def __init__(self, value: SSAValue):
        super().__init__(operands=[value], result_types=[ShardingType()])


@irdl_op_definition
class ShardShapeOp(IRDLOperation):
    """The shape of one device's shard of a tensor of shape `dims`, without halos."""

    name = "shard.shard_shape"

    dims = prop_def(DenseArrayBase[I64])
    device = prop_def(DenseArrayBase[I64])
    dims_dynamic = var_operand_def(IndexType)
    sharding = operand_def(ShardingType)
    device_dynamic = var_operand_def(IndexType)
    result = var_result_def(IndexType)

    irdl_options = (AttrSizedOperandSegments(),)

    traits = traits_def(Pure())

    assembly_format = (
        "`dims` `=` custom<DynamicIndexList>($dims_dynamic, $dims) `sharding` `=` $sharding "
        "`device` `=` custom<DynamicIndexList>($device_dynamic, $device) "
        "attr-dict `:` type(results)"
    )
    custom_directives = (DynamicIndexList,)

    def __init__(
        self,
        dims: Sequence[int | SSAValue],
        sharding: SSAValue | ShardingOp,
        device: Sequence[int | SSAValue],
    ):
        static_dims, dynamic_dims = split_index_list(dims)
        static_device, dynamic_device = split_index_list(device)
        super().__init__(
            operands=[dynamic_dims, sharding, dynamic_device],
            properties={"dims": static_dims, "device": static_device},
            result_types=[[INDEX] * len(dims)],
        )

    def verify_(self) -> None:
        dims = self.dims.get_values()
        verify_index_list("dims", dims, self.dims_dynamic)
        verify_index_list("device", self.device.get_values(), self.device_dynamic)
        verify_result_count(self, len(dims))
        if not isinstance(sharding := self.sharding.owner, ShardingOp):
            return
        sharding.verify_tensor_shape([None if size == DYNAMIC_INDEX else size for size in dims])
        for axis in (axis for axes in sharding.axes_by_dim for axis in axes):
            if axis >= len(self.device):
                raise VerifyException(f"device has no coordinate for grid axis {axis}")
