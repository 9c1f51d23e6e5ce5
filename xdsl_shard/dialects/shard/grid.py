"""Device grids, and the ops that query them."""

from abc import ABC
from collections.abc import Iterable, Sequence

from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    I64,
    ArrayAttr,
    DenseArrayBase,
    FlatSymbolRefAttr,
    IndexType,
    ModuleOp,
    StringAttr,
    SymbolNameConstraint,
    SymbolRefAttr,
    i16,
    i64,
)
from xdsl.dialects.shard import ShardAxesAttr
from xdsl.dialects.utils import DimensionList, split_dynamic_index_list
from xdsl.ir import Operation, SSAValue
from xdsl.irdl import (
    IRDLOperation,
    irdl_op_definition,
    prop_def,
    result_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.traits import Pure, SymbolOpInterface, SymbolTable
from xdsl.utils.exceptions import VerifyException

from xdsl_shard.dialects.index_builder import INDEX
from xdsl_shard.layout import Axes, Device, Grid
from xdsl_shard.layout.integers import Integer, are_static, make_symbol, maximum, minimum

AXIS_NAMES_ATTR = "shard.axis_names"


def build_axes_attr(axes: Sequence[int]) -> ShardAxesAttr:
    return DenseArrayBase.from_list(i16, list(axes))


def split_index_list(
    entries: Sequence[int | SSAValue],
) -> tuple[DenseArrayBase[I64], list[SSAValue]]:
    """Split `entries`, a list of ints and SSA values, into a static array and dynamic operands."""
    static, dynamic = split_dynamic_index_list(entries, DYNAMIC_INDEX)
    return DenseArrayBase.from_list(i64, static), dynamic


@irdl_op_definition
class GridOp(IRDLOperation):
    """A named grid of devices. A size of None or `DYNAMIC_INDEX` is dynamic."""

    name = "shard.grid"

    sym_name = prop_def(SymbolNameConstraint())
    shape = prop_def(DenseArrayBase[I64])

    traits = traits_def(SymbolOpInterface(), Pure())

    assembly_format = "$sym_name `(` `shape` `=` custom<DimensionList>($shape) `)` attr-dict"
    custom_directives = (DimensionList,)

    def __init__(self, name: str, shape: Sequence[int | None], axis_names: Sequence[str] = ()):
        sizes, _ = split_index_list(
            [DYNAMIC_INDEX if size is None else int(size) for size in shape]
        )
        names = ArrayAttr(map(StringAttr, axis_names)) if axis_names else None
        super().__init__(
            properties={"sym_name": StringAttr(name), "shape": sizes},
            attributes={AXIS_NAMES_ATTR: names},
        )

    @staticmethod
    def from_grid(grid: Grid) -> GridOp:
        shape = [size if are_static(size) else None for size in grid.shape]
        return GridOp(grid.name, shape, grid.axis_names)

    @property
    def grid(self) -> Grid:
        """The equivalent `Grid`. The size of a dynamic axis is `symbol((name, axis))`."""
        name = self.sym_name.data
        shape = tuple(
            make_symbol((name, axis)) if size == DYNAMIC_INDEX else size
            for axis, size in enumerate(self.shape.get_values())
        )
        return Grid(shape, name, self.axis_names)

    @property
    def axis_names(self) -> tuple[str, ...]:
        names = self.attributes.get(AXIS_NAMES_ATTR)
        if not isinstance(names, ArrayAttr):
            return ()
        return tuple(name.data for name in names if isinstance(name, StringAttr))

    @property
    def reference(self) -> SymbolRefAttr:
        return SymbolRefAttr(self.sym_name)

    def verify_(self) -> None:
        shape = self.shape.get_values()
        if not shape:
            raise VerifyException("rank of grid is expected to be a positive integer")
        if any(size < 1 and size != DYNAMIC_INDEX for size in shape):
            raise VerifyException("dimension size of a grid is expected to be positive or dynamic")
        if AXIS_NAMES_ATTR in self.attributes and len(self.axis_names) != len(shape):
            raise VerifyException(f"{AXIS_NAMES_ATTR} must hold one string for each grid axis")


class GridUserOp(IRDLOperation, ABC):
    """An op that references a grid by symbol."""

    grid = prop_def(FlatSymbolRefAttr)


def grid_of(op: GridUserOp) -> GridOp:
    """Return the grid that `op` references, from the nearest enclosing symbol table."""
    name = op.grid.root_reference
    scope: Operation | None = op.parent_op()
    while not (scope is None or isinstance(scope, ModuleOp) or scope.has_trait(SymbolTable)):
        scope = scope.parent_op()
    for candidate in () if scope is None else scope.regions[0].block.ops:
        if candidate.name == GridOp.name and candidate.properties.get("sym_name") == name:
            if isinstance(candidate, GridOp):
                return candidate
            # A script may combine this package's ops with upstream's grid op class.
            return GridOp.create(properties=candidate.properties)
    raise VerifyException(f'Undefined required grid symbol "{name.data}".')


def verify_axes(axes: Sequence[int], grid: Grid) -> None:
    if len(set(axes)) != len(axes):
        raise VerifyException("Grid axes contains duplicate elements.")
    for axis in axes:
        if not 0 <= axis < len(grid.shape):
            raise VerifyException(
                f"0-based grid axis index {axis} is out of bounds. "
                f'The referenced grid "{grid.name}" is of rank {len(grid.shape)}.'
            )


def verify_index_list(name: str, static: Iterable[int], dynamic: Sequence[SSAValue]) -> None:
    expected = list(static).count(DYNAMIC_INDEX)
    if expected != len(dynamic):
        raise VerifyException(f"expected {expected} dynamic {name} values, but got {len(dynamic)}")


def verify_result_count(op: Operation, expected: int) -> None:
    if len(op.results) != expected:
        raise VerifyException(
            f"Unexpected number of results {len(op.results)}. Expected {expected}."
        )


class AxisQueryOp(GridUserOp, ABC):
    """An op with one result for each of `axes`, or for every axis if none is listed."""

    axes = prop_def(ShardAxesAttr, default_value=build_axes_attr(()))
    result = var_result_def(IndexType)

    traits = traits_def(Pure())

    def __init__(self, grid: GridOp, axes: Sequence[int] = ()):
        super().__init__(
            properties={"grid": grid.reference, "axes": build_axes_attr(axes)},
            result_types=[[INDEX] * (len(axes) or len(grid.shape))],
        )

    @property
    def queried_axes(self) -> Axes:
        return tuple(self.axes.get_values() or range(len(self.results)))

    def verify_(self) -> None:
        grid = grid_of(self).grid
        verify_axes(self.axes.get_values(), grid)
        verify_result_count(self, len(self.axes) or len(grid.shape))


@irdl_op_definition
class GridShapeOp(AxisQueryOp):
    """The number of devices along each axis."""

    name = "shard.grid_shape"

    assembly_format = "$grid (`axes` `=` $axes^)? attr-dict `:` type($result)"


@irdl_op_definition
class ProcessMultiIndexOp(AxisQueryOp):
    """This device's coordinate on each axis."""

    name = "shard.process_multi_index"

    assembly_format = "`on` $grid (`axes` `=` $axes^)? attr-dict `:` type($result)"


@irdl_op_definition
class ProcessLinearIndexOp(GridUserOp):
    """This device's linear index, in row-major order."""

    name = "shard.process_linear_index"

    result = result_def(IndexType)

    traits = traits_def(Pure())

    assembly_format = "`on` $grid attr-dict `:` type($result)"

    def __init__(self, grid: GridOp):
        super().__init__(properties={"grid": grid.reference}, result_types=[INDEX])

    def verify_(self) -> None:
        grid_of(self)


@irdl_op_definition
class NeighborsLinearIndicesOp(GridUserOp):
    """The linear indices of the devices before and after `device` along `split_axes`, or -1."""

    name = "shard.neighbors_linear_indices"

    device = var_operand_def(IndexType)
    split_axes = prop_def(ShardAxesAttr)
    neighbor_down = result_def(IndexType)
    neighbor_up = result_def(IndexType)

    traits = traits_def(Pure())

    assembly_format = (
        "`on` $grid `[` $device `]` `split_axes` `=` $split_axes attr-dict `:` type(results)"
    )

    def __init__(self, grid: GridOp, device: Sequence[SSAValue], split_axes: Sequence[int]):
        super().__init__(
            operands=[device],
            properties={"grid": grid.reference, "split_axes": build_axes_attr(split_axes)},
            result_types=[INDEX, INDEX],
        )

    def compute_neighbors(self, grid: Grid, device: Device) -> tuple[Integer, Integer]:
        """Return the op's results for `device`, whose coordinates may be any `Integer`."""
        axes = self.split_axes.get_values()
        position, last_position = grid.get_position(device, axes), grid.group_size(axes) - 1

        def get_linear_index(neighbor: Integer, exists: Integer) -> Integer:
            return (grid.get_linear_index(grid.get_peer(device, axes, neighbor)) + 1) * exists - 1

        lower, upper = maximum(position - 1, 0), minimum(position + 1, last_position)
        return get_linear_index(lower, position - lower), get_linear_index(upper, upper - position)

    def verify_(self) -> None:
        grid = grid_of(self).grid
        verify_axes(self.split_axes.get_values(), grid)
        if len(self.device) != len(grid.shape):
            raise VerifyException(
                f"device has {len(self.device)} coordinates for a grid of {len(grid.shape)} axes"
            )
