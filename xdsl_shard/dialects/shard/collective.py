"""Base classes of the collective ops: operands, result shape inference and verification."""

from abc import ABC
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar

from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    I64,
    DenseArrayBase,
    IndexType,
    IntegerAttr,
    MemRefType,
    TensorType,
)
from xdsl.dialects.shard import ReductionKind, ReductionKindAttr, ShardAxesAttr
from xdsl.ir import Attribute, OpResult, SSAValue
from xdsl.irdl import prop_def, traits_def
from xdsl.utils.exceptions import VerifyException

from xdsl_shard.dialects.element_types import get_element_type, get_static_shape
from xdsl_shard.dialects.index_builder import INDEX
from xdsl_shard.dialects.shard.grid import (
    GridOp,
    GridUserOp,
    build_axes_attr,
    grid_of,
    verify_axes,
    verify_index_list,
)
from xdsl_shard.dialects.shard.traits import HasShardPatterns
from xdsl_shard.layout import Axes, Grid
from xdsl_shard.layout.integers import are_static

type Shape = tuple[int | None, ...]
"""A shape with None for each dynamic size."""

GROUP_FORMAT = "$input `on` $grid (`grid_axes` `=` $grid_axes^)? "
REDUCTION_FORMAT = "(`reduction` `=` $reduction^)? "
TYPES_FORMAT = "attr-dict `:` type($input) `->` type($result)"


def build_dim_attr(dim: int) -> Attribute:
    return IntegerAttr(dim, INDEX)


def replace_shape(value_type: Attribute, shape: Shape) -> Attribute:
    """Return the tensor or memref type with `shape` and the element type of `value_type`."""
    container = MemRefType if isinstance(value_type, MemRefType) else TensorType
    sizes = [DYNAMIC_INDEX if size is None else size for size in shape]
    return container(get_element_type(value_type), sizes)  # pyright: ignore[reportArgumentType]


def verify_dim_size(value: SSAValue, dim: int, expected: int | None, role: str = "result") -> None:
    """
    Verify that dimension `dim` of `value` has the size `expected`, which is None if dynamic.

    A dynamic size matches any `expected`, but a static size does not match None.
    """
    if (size := get_static_shape(value.type)[dim]) not in (None, expected):
        raise VerifyException(
            f"Dimension size mismatch for {role} axis {dim}. "
            f"Expected {'dynamic' if expected is None else expected}, but got {size}."
        )


class CollectiveCommunicationOp(GridUserOp, ABC):
    """
    An op over each group of devices whose coordinates differ only along `grid_axes`.

    The result shape is that of splitting the input along `split_dim` into one block per device of
    the group, and concatenating the devices' blocks along `concat_dim`.
    """

    grid_axes = prop_def(ShardAxesAttr, default_value=build_axes_attr(()))

    traits = traits_def(HasShardPatterns())

    ALLOWS_RANK_0: ClassVar[bool] = False

    def __init__(
        self,
        value: SSAValue,
        grid: GridOp,
        axes: Sequence[int],
        result_type: Attribute | None,
        properties: Mapping[str, Attribute | None],
        *operands: Sequence[SSAValue],
    ):
        super().__init__(
            operands=[value, *operands],
            properties={"grid": grid.reference, "grid_axes": build_axes_attr(axes), **properties},
            result_types=[result_type or value.type],
        )
        if result_type is None and (self.split_dim, self.concat_dim) != (None, None):
            # `split_dim` and `concat_dim` read properties, so infer the type after setting them.
            self._verify_dims()
            inferred = replace_shape(value.type, self._infer_static_result_shape(grid.grid))
            self.set_results([OpResult(inferred, self, 0)])

    @property
    def axes(self) -> Axes:
        return tuple(self.grid_axes.get_values())

    @property
    def split_dim(self) -> int | None:
        return None

    @property
    def concat_dim(self) -> int | None:
        return None

    @property
    def peer(self) -> tuple[str, DenseArrayBase[I64], Sequence[SSAValue]] | None:
        """The root, source or destination, as `(name, static coordinates, dynamic coordinates)`."""
        return None

    def infer_result_shape[Size](
        self,
        input_shape: Sequence[Size],
        get_block_size: Callable[[Size], Size],
        sum_over_group: Callable[[Callable[[Size], Size]], Size],
    ) -> tuple[Size, ...]:
        """
        Return a device's result shape, for any representation of sizes.

        `get_block_size(n)` is the size of the device's block of `n` elements. `sum_over_group(f)`
        is the sum of `f(n)` over the sizes `n` that the group's inputs have along `concat_dim`.
        """
        shape: list[Size] = []
        for dim, size in enumerate(input_shape):
            split = get_block_size if dim == self.split_dim else lambda size: size
            shape.append(sum_over_group(split) if dim == self.concat_dim else split(size))
        return tuple(shape)

    def _infer_static_result_shape(self, grid: Grid) -> Shape:
        shape = get_static_shape(self.operands[0].type)
        group_size = grid.group_size(self.axes)
        if not are_static(group_size):
            resized_dims = {self.split_dim} ^ {self.concat_dim}
            return tuple(None if dim in resized_dims else size for dim, size in enumerate(shape))
        return self.infer_result_shape(
            shape,
            lambda size: None if size is None or size % group_size else size // group_size,
            lambda split: (size := split(shape[self.concat_dim or 0])) and size * group_size,
        )

    def verify_(self) -> None:
        self._verify_types()
        grid = grid_of(self).grid
        verify_axes(self.axes, grid)
        self._verify_peer(grid)
        self._verify_dims()
        if self.split_dim is not None and self.concat_dim is None:
            self._verify_divisible(self.split_dim, grid.group_size(self.axes))
        if (self.split_dim, self.concat_dim) != (None, None):
            expected = self._infer_static_result_shape(grid)
            # MLIR reports a mismatch in `split_dim` last.
            for dim in sorted(range(len(expected)), key=lambda dim: dim == self.split_dim):
                verify_dim_size(self.results[0], dim, expected[dim])

    def _verify_types(self) -> None:
        operand, result = self.operands[0].type, self.results[0].type
        input_shape, result_shape = get_static_shape(operand), get_static_shape(result)
        if not input_shape and not self.ALLOWS_RANK_0:
            raise VerifyException(f"operand must be a non-0-ranked tensor, but got {operand}")
        changes_element_type = get_element_type(operand) != get_element_type(result)
        if changes_element_type and not isinstance(self, ReductionOp):
            raise VerifyException(
                "failed to verify that all of {input, result} have same element type"
            )
        if len(input_shape) != len(result_shape):
            raise VerifyException("failed to verify that all of {input, result} have same rank")
        if (self.split_dim, self.concat_dim) != (None, None):
            return
        if self.peer is not None and input_shape != result_shape:
            raise VerifyException("failed to verify that all of {input, result} have same shape")
        if any(
            None not in sizes and sizes[0] != sizes[1] for sizes in zip(input_shape, result_shape)
        ):
            raise VerifyException("requires the same shape for all operands and results")

    def _verify_dims(self) -> None:
        rank = len(get_static_shape(self.operands[0].type))
        concat_role = "Gather" if self.split_dim is None else "Concat"
        for role, dim in (("Split", self.split_dim), (concat_role, self.concat_dim)):
            if dim is not None and not 0 <= dim < rank:
                raise VerifyException(f"{role} axis {dim} is out of bounds [0, {rank}).")

    def _verify_divisible(self, dim: int, group_size: int) -> None:
        size = get_static_shape(self.operands[0].type)[dim]
        if size is not None and are_static(group_size) and size % group_size:
            raise VerifyException(
                f"Operand dimension size {size} is not divisible by collective device group size "
                f"{group_size} for tensor axis {dim}."
            )

    def _verify_peer(self, grid: Grid) -> None:
        if self.peer is None:
            return
        name, static, dynamic = self.peer
        coordinates = static.get_values()
        verify_index_list(name, coordinates, dynamic)
        if len(coordinates) != len(self.axes):
            raise VerifyException(
                f'In-group device "{name}" has unexpected multi-index size {len(coordinates)}. '
                f"Expected {len(self.axes)}."
            )
        for index, (coordinate, axis) in enumerate(zip(coordinates, self.axes)):
            size = grid.shape[axis]
            if coordinate != DYNAMIC_INDEX and (
                coordinate < 0 or (are_static(size) and coordinate >= size)
            ):
                raise VerifyException(
                    f'Out of bounds coordinate {index} for in-group device "{name}". '
                    f"Got {coordinate}, but expected value in the range "
                    f"[0, {size - 1 if are_static(size) else '?'}]."
                )


class ReductionOp(CollectiveCommunicationOp, ABC):
    """A collective that casts its inputs to the result's element type and reduces them."""

    reduction = prop_def(ReductionKindAttr, default_value=ReductionKindAttr(ReductionKind.SUM))

    @property
    def kind(self) -> ReductionKind:
        return self.reduction.data


class ScatteringOp(CollectiveCommunicationOp, ABC):
    """A collective whose result on each device is one block along `scatter_axis`."""

    scatter_axis = prop_def(IntegerAttr[IndexType])

    def __post_init__(self) -> None:
        if "scatter_dim" in self.properties:  # The generic form of releases after MLIR 22.
            self.properties["scatter_axis"] = self.properties.pop("scatter_dim")
        super().__post_init__()

    @property
    def split_dim(self) -> int:
        return self.scatter_axis.value.data
