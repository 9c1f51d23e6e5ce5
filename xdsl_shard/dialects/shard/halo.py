"""`shard.update_halo`, which exchanges halos between neighboring devices."""

from collections.abc import Sequence
from typing import ClassVar

from xdsl.dialects.builtin import MemRefType, TensorType, i64
from xdsl.ir import SSAValue
from xdsl.irdl import (
    VarConstraint,
    irdl_op_definition,
    operand_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.utils.exceptions import VerifyException

from xdsl_shard.dialects.element_types import get_static_shape
from xdsl_shard.dialects.index_builder import to_integer
from xdsl_shard.dialects.shard.grid import GridOp, split_index_list
from xdsl_shard.dialects.shard.sharding import SplitAxesOp, build_split_axes_attr
from xdsl_shard.dialects.shard.traits import CollectiveEffect
from xdsl_shard.layout import Axes, Span
from xdsl_shard.layout.integers import Integer, are_static

IN_PADDING_ATTR = "shard.in_padding"
"""Marks an op that is the only user of a `tensor.pad` and writes only the padding elements."""


@irdl_op_definition
class UpdateHaloOp(SplitAxesOp):
    """
    Fills the halos of a shard, including corners, from the cores of other devices. Halo elements
    beyond the grid boundary are unchanged. A memref is updated in place.
    """

    name = "shard.update_halo"

    T: ClassVar = VarConstraint("T", MemRefType.constr() | TensorType.constr())

    destination = operand_def(T)
    halo_sizes = var_operand_def(i64)
    result = result_def(T)

    traits = traits_def(CollectiveEffect())

    assembly_format = (
        "$destination `on` $grid `split_axes` `=` $split_axes "
        "(`halo_sizes` `=` custom<DynamicIndexList>($halo_sizes, $static_halo_sizes)^)? "
        "attr-dict `:` type($result)"
    )

    def __init__(
        self,
        value: SSAValue,
        grid: GridOp,
        split_axes: Sequence[Sequence[int]],
        halo_sizes: Sequence[int | SSAValue] = (),
    ):
        """`halo_sizes` has a low and a high width for each dimension that is split."""
        static, dynamic = split_index_list(halo_sizes)
        super().__init__(
            operands=[value, dynamic],
            properties={
                "grid": grid.reference,
                "split_axes": build_split_axes_attr(split_axes),
                "static_halo_sizes": static,
            },
            result_types=[value.type],
        )

    @property
    def axes(self) -> Axes:
        """Every axis that a dimension is split over, in the grid's order."""
        return tuple(sorted(axis for axes in self.axes_by_dim for axis in axes))

    def get_spans(self, values: Sequence[Integer] | None = None) -> tuple[Span, ...]:
        """Return each dimension's axes and halo. Dynamic widths are `values`, or else symbols."""
        values = [to_integer(size) for size in self.halo_sizes] if values is None else values
        return self.build_spans(len(get_static_shape(self.destination.type)), values)

    def verify_(self) -> None:
        shape = get_static_shape(self.destination.type)
        if not shape:
            raise VerifyException("operand must be a non-0-ranked tensor or memref")
        self.verify_axes_and_halos(self.halo_sizes)
        self.get_verified_grid()
        self.verify_rank(len(shape))
        for dim, (span, size) in enumerate(zip(self.get_spans(), shape)):
            if size is not None and are_static(*span.halo) and sum(span.halo) > size:
                raise VerifyException(f"the halos of dimension {dim} exceed its size of {size}")
