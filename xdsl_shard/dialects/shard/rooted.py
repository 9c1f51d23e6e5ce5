"""The collectives that designate one device of a group as root, source or destination."""

from abc import ABC
from collections.abc import Sequence
from typing import ClassVar

from xdsl.dialects.builtin import (
    I64,
    DenseArrayBase,
    IndexType,
    IntegerAttr,
    TensorType,
)
from xdsl.dialects.shard import ReductionKind, ReductionKindAttr
from xdsl.dialects.utils import DynamicIndexList
from xdsl.ir import Attribute, SSAValue
from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    result_def,
    traits_def,
    var_operand_def,
)

from xdsl_shard.dialects.shard.collective import (
    GROUP_FORMAT,
    REDUCTION_FORMAT,
    CollectiveCommunicationOp,
    ReductionOp,
    ScatteringOp,
    build_dim_attr,
)
from xdsl_shard.dialects.shard.grid import GridOp, split_index_list
from xdsl_shard.dialects.shard.syntax import OptionalIndexList, ScatterAxis
from xdsl_shard.dialects.shard.traits import CollectiveEffect

_TYPES_FORMAT = "attr-dict `:` functional-type(operands, results)"
_ROOT_FORMAT = "`root` `=` custom<DynamicIndexList>($root_dynamic, $root) " + _TYPES_FORMAT


class RootedOp(CollectiveCommunicationOp, ABC):
    """A collective to or from `root`, which has one coordinate for each of `grid_axes`."""

    input = operand_def(TensorType)
    root = prop_def(DenseArrayBase[I64])
    root_dynamic = var_operand_def(IndexType)
    result = result_def(TensorType)

    traits = traits_def(CollectiveEffect())

    custom_directives = (DynamicIndexList, ScatterAxis)

    @property
    def peer(self) -> tuple[str, DenseArrayBase[I64], Sequence[SSAValue]]:
        return "root", self.root, self.root_dynamic


@irdl_op_definition
class BroadcastOp(RootedOp):
    """Copies the root's input to every device of the group."""

    name = "shard.broadcast"

    assembly_format = GROUP_FORMAT + _ROOT_FORMAT

    ALLOWS_RANK_0: ClassVar[bool] = True

    def __init__(
        self,
        value: SSAValue,
        grid: GridOp,
        axes: Sequence[int],
        root: Sequence[int | SSAValue],
        result_type: Attribute | None = None,
    ):
        static, dynamic = split_index_list(root)
        properties = {"root": static}
        super().__init__(value, grid, axes, result_type, properties, dynamic)


@irdl_op_definition
class GatherOp(RootedOp):
    """Concatenates the group's inputs along `gather_axis` on the root. Other devices get zeros."""

    name = "shard.gather"

    gather_axis = prop_def(IntegerAttr[IndexType])

    assembly_format = GROUP_FORMAT + "`gather_axis` `=` $gather_axis " + _ROOT_FORMAT

    def __init__(
        self,
        value: SSAValue,
        grid: GridOp,
        axes: Sequence[int],
        gather_axis: int,
        root: Sequence[int | SSAValue],
        result_type: Attribute | None = None,
    ):
        static, dynamic = split_index_list(root)
        properties = {"gather_axis": build_dim_attr(gather_axis), "root": static}
        super().__init__(value, grid, axes, result_type, properties, dynamic)

    @property
    def concat_dim(self) -> int:
        return self.gather_axis.value.data


@irdl_op_definition
class ReduceOp(RootedOp, ReductionOp):
    """Reduces the group's inputs elementwise onto the root. Other devices get zeros."""

    name = "shard.reduce"

    assembly_format = GROUP_FORMAT + REDUCTION_FORMAT + _ROOT_FORMAT

    ALLOWS_RANK_0: ClassVar[bool] = True

    def __init__(
        self,
        value: SSAValue,
        grid: GridOp,
        axes: Sequence[int],
        root: Sequence[int | SSAValue],
        kind: ReductionKind | str = ReductionKind.SUM,
        result_type: Attribute | None = None,
    ):
        static, dynamic = split_index_list(root)
        properties = {"root": static, "reduction": ReductionKindAttr(ReductionKind(kind))}
        super().__init__(value, grid, axes, result_type, properties, dynamic)


@irdl_op_definition
class ScatterOp(RootedOp, ScatteringOp):
    """Splits the root's input along `scatter_axis`, and sends block `i` to device `i`."""

    name = "shard.scatter"

    assembly_format = GROUP_FORMAT + "custom<ScatterAxis>($scatter_axis) " + _ROOT_FORMAT

    def __init__(
        self,
        value: SSAValue,
        grid: GridOp,
        axes: Sequence[int],
        scatter_axis: int,
        root: Sequence[int | SSAValue],
        result_type: Attribute | None = None,
    ):
        static, dynamic = split_index_list(root)
        properties = {"scatter_axis": build_dim_attr(scatter_axis), "root": static}
        super().__init__(value, grid, axes, result_type, properties, dynamic)


@irdl_op_definition
class SendOp(CollectiveCommunicationOp):
    """Sends the input to `destination` without blocking. The result is the input."""

    name = "shard.send"

    input = operand_def(TensorType)
    destination = prop_def(DenseArrayBase[I64])
    destination_dynamic = var_operand_def(IndexType)
    result = result_def(TensorType)

    assembly_format = (
        GROUP_FORMAT
        + "`destination` `=` custom<DynamicIndexList>($destination_dynamic, $destination) "
        + _TYPES_FORMAT
    )
    custom_directives = (DynamicIndexList,)

    def __init__(
        self,
        value: SSAValue,
        grid: GridOp,
        axes: Sequence[int],
        destination: Sequence[int | SSAValue],
        result_type: Attribute | None = None,
    ):
        static, dynamic = split_index_list(destination)
        properties = {"destination": static}
        super().__init__(value, grid, axes, result_type, properties, dynamic)

    @property
    def peer(self) -> tuple[str, DenseArrayBase[I64], Sequence[SSAValue]]:
        return "destination", self.destination, self.destination_dynamic


@irdl_op_definition
class RecvOp(CollectiveCommunicationOp):
    """Receives a tensor of the input's shape from `source`, by default any device of the group."""

    name = "shard.recv"

    input = operand_def(TensorType)
    source = opt_prop_def(DenseArrayBase[I64])
    source_dynamic = var_operand_def(IndexType)
    result = result_def(TensorType)

    assembly_format = (
        GROUP_FORMAT
        + "(`source` `=` custom<OptionalIndexList>($source_dynamic, $source)^)? "
        + _TYPES_FORMAT
    )
    custom_directives = (OptionalIndexList,)

    def __init__(
        self,
        value: SSAValue,
        grid: GridOp,
        axes: Sequence[int],
        source: Sequence[int | SSAValue] | None = None,
        result_type: Attribute | None = None,
    ):
        static, dynamic = split_index_list(source or ())
        properties = {"source": None if source is None else static}
        super().__init__(value, grid, axes, result_type, properties, dynamic)

    @property
    def peer(self) -> tuple[str, DenseArrayBase[I64], Sequence[SSAValue]] | None:
        return None if self.source is None else ("source", self.source, self.source_dynamic)
