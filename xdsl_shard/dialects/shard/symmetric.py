"""The collectives in which every device of a group has the same role."""

from collections.abc import Sequence
from typing import ClassVar

from xdsl.dialects.builtin import (
    I64,
    IndexType,
    IntegerAttr,
    MemRefType,
    TensorType,
    UnitAttr,
    i64,
)
from xdsl.dialects.shard import ReductionKind, ReductionKindAttr
from xdsl.ir import Attribute, SSAValue
from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    result_def,
    traits_def,
)
from xdsl.traits import Pure
from xdsl.utils.exceptions import VerifyException

from xdsl_shard.dialects.shard.collective import (
    GROUP_FORMAT,
    REDUCTION_FORMAT,
    TYPES_FORMAT,
    CollectiveCommunicationOp,
    ReductionOp,
    ScatteringOp,
    build_dim_attr,
)
from xdsl_shard.dialects.shard.grid import GridOp
from xdsl_shard.dialects.shard.syntax import ScatterAxis
from xdsl_shard.dialects.shard.traits import CollectiveEffect


@irdl_op_definition
class AllGatherOp(CollectiveCommunicationOp):
    """Concatenates the group's inputs along `gather_axis` on every device."""

    name = "shard.all_gather"

    input = operand_def(TensorType)
    gather_axis = prop_def(IntegerAttr[IndexType])
    result = result_def(TensorType)

    traits = traits_def(CollectiveEffect())

    assembly_format = GROUP_FORMAT + "`gather_axis` `=` $gather_axis " + TYPES_FORMAT

    def __init__(
        self,
        value: SSAValue,
        grid: GridOp,
        axes: Sequence[int],
        gather_axis: int,
        result_type: Attribute | None = None,
    ):
        properties = {"gather_axis": build_dim_attr(gather_axis)}
        super().__init__(value, grid, axes, result_type, properties)

    @property
    def concat_dim(self) -> int:
        return self.gather_axis.value.data


@irdl_op_definition
class AllReduceOp(ReductionOp):
    """Reduces the group's inputs elementwise, with the result on every device."""

    name = "shard.all_reduce"

    input = operand_def(MemRefType.constr() | TensorType.constr())
    result = result_def(MemRefType.constr() | TensorType.constr())

    traits = traits_def(CollectiveEffect())

    assembly_format = GROUP_FORMAT + REDUCTION_FORMAT + TYPES_FORMAT

    ALLOWS_RANK_0: ClassVar[bool] = True

    def __init__(
        self,
        value: SSAValue,
        grid: GridOp,
        axes: Sequence[int],
        kind: ReductionKind | str = ReductionKind.SUM,
        result_type: Attribute | None = None,
    ):
        properties = {"reduction": ReductionKindAttr(ReductionKind(kind))}
        super().__init__(value, grid, axes, result_type, properties)


@irdl_op_definition
class AllSliceOp(CollectiveCommunicationOp):
    """Extracts block `i` of the input along `slice_axis` on device `i`, without communication."""

    name = "shard.all_slice"

    input = operand_def(TensorType)
    slice_axis = prop_def(IntegerAttr[IndexType])
    result = result_def(TensorType)

    traits = traits_def(Pure())

    assembly_format = GROUP_FORMAT + "`slice_axis` `=` $slice_axis " + TYPES_FORMAT

    def __init__(
        self,
        value: SSAValue,
        grid: GridOp,
        axes: Sequence[int],
        slice_axis: int,
        result_type: Attribute | None = None,
    ):
        properties = {"slice_axis": build_dim_attr(slice_axis)}
        super().__init__(value, grid, axes, result_type, properties)

    @property
    def split_dim(self) -> int:
        return self.slice_axis.value.data


@irdl_op_definition
class AllToAllOp(CollectiveCommunicationOp):
    """
    Splits each input along `split_axis` and sends block `i` to device `i`, which concatenates the
    blocks along `concat_axis`.
    """

    name = "shard.all_to_all"

    input = operand_def(TensorType)
    split_axis = prop_def(IntegerAttr[IndexType])
    concat_axis = prop_def(IntegerAttr[IndexType])
    result = result_def(TensorType)

    traits = traits_def(CollectiveEffect())

    assembly_format = (
        GROUP_FORMAT + "`split_axis` `=` $split_axis `concat_axis` `=` $concat_axis " + TYPES_FORMAT
    )

    def __init__(
        self,
        value: SSAValue,
        grid: GridOp,
        axes: Sequence[int],
        split_axis: int,
        concat_axis: int,
        result_type: Attribute | None = None,
    ):
        properties = {
            "split_axis": build_dim_attr(split_axis),
            "concat_axis": build_dim_attr(concat_axis),
        }
        super().__init__(value, grid, axes, result_type, properties)

    @property
    def split_dim(self) -> int:
        return self.split_axis.value.data

    @property
    def concat_dim(self) -> int:
        return self.concat_axis.value.data


@irdl_op_definition
class ReduceScatterOp(ReductionOp, ScatteringOp):
    """Reduces the group's inputs. Device `i` receives block `i` along `scatter_axis`."""

    name = "shard.reduce_scatter"

    input = operand_def(TensorType)
    result = result_def(TensorType)

    traits = traits_def(CollectiveEffect())

    assembly_format = (
        GROUP_FORMAT + REDUCTION_FORMAT + "custom<ScatterAxis>($scatter_axis) " + TYPES_FORMAT
    )
    custom_directives = (ScatterAxis,)

    def __init__(
        self,
        value: SSAValue,
        grid: GridOp,
        axes: Sequence[int],
        scatter_axis: int,
        kind: ReductionKind | str = ReductionKind.SUM,
        result_type: Attribute | None = None,
    ):
        properties = {
            "scatter_axis": build_dim_attr(scatter_axis),
            "reduction": ReductionKindAttr(ReductionKind(kind)),
        }
        super().__init__(value, grid, axes, result_type, properties)


@irdl_op_definition
class ShiftOp(CollectiveCommunicationOp):
    """Sends from index i to i + `offset` along the grid axis `shift_axis`."""

    name = "shard.shift"

    input = operand_def(TensorType)
    shift_axis = prop_def(IntegerAttr[IndexType])
    offset = prop_def(IntegerAttr[I64])
    rotate = opt_prop_def(UnitAttr)
    result = result_def(TensorType)

    traits = traits_def(CollectiveEffect())

    assembly_format = (
        GROUP_FORMAT
        + "`shift_axis` `=` $shift_axis `offset` `=` $offset (`rotate` $rotate^)? "
        + TYPES_FORMAT
    )

    def __init__(
        self,
        value: SSAValue,
        grid: GridOp,
        axes: Sequence[int],
        shift_axis: int,
        offset: int,
        rotate: bool = False,
        result_type: Attribute | None = None,
    ):
        properties = {
            "shift_axis": build_dim_attr(shift_axis),
            "offset": IntegerAttr(offset, i64),
            "rotate": UnitAttr() if rotate else None,
        }
        super().__init__(value, grid, axes, result_type, properties)

    def verify_(self) -> None:
        super().verify_()
        if (axis := self.shift_axis.value.data) not in self.axes:
            raise VerifyException(
                f"Invalid shift axis {axis}. It must be one of the grouping grid axes."
            )
