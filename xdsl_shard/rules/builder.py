"""A builder for the ops of the SPMD program."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
from xdsl.dialects import arith, cf, linalg, tensor
from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    DenseArrayBase,
    LocationAttr,
    TensorType,
    UnknownLoc,
    i64,
)
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue

from xdsl_shard.dialects.element_types import get_element_type, get_static_shape
from xdsl_shard.dialects.index_builder import INDEX, IndexBuilder
from xdsl_shard.layout import Device, Grid, Layout, Span
from xdsl_shard.layout.integers import (
    Integer,
    are_static,
    iter_symbol_keys,
    make_symbol,
    substitute_symbols,
)
from xdsl_shard.layout.layout import get_local_size


@dataclass(frozen=True)
class DeviceCoordinate:
    """The symbol key for the executing device's coordinate on grid axis `axis`."""

    axis: int


def build_tensor_type(element: Attribute, shape: Sequence[Integer | None]) -> TensorType:
    """Return a tensor type with the element type of `element`. Non-static sizes become `?`."""
    sizes = [int(n) if n is not None and are_static(n) else DYNAMIC_INDEX for n in shape]
    return TensorType(get_element_type(element), sizes)


@lru_cache(maxsize=4096)
def _fold_device_invariant(integer: Integer, grid: Grid) -> Integer:
    """Return `integer` as an int if it is equal on all devices of `grid`, else unchanged."""
    keys = set(iter_symbol_keys(integer))
    if not all(
        isinstance(key, DeviceCoordinate) and are_static(grid.shape[key.axis]) for key in keys
    ):
        return integer
    axes = sorted(key.axis for key in keys if isinstance(key, DeviceCoordinate))
    coordinates = dict(zip(axes, np.ix_(*(range(grid.shape[axis]) for axis in axes))))
    values = np.asarray(substitute_symbols(integer, lambda key: coordinates[key.axis]))
    return int(values.flat[0]) if values.min() == values.max() else integer


@dataclass(kw_only=True)
class ShardBuilder(IndexBuilder):
    """An `IndexBuilder` for expressions over `device`. Device-invariant ones fold to constants."""

    grid: Grid
    location: LocationAttr = field(default_factory=UnknownLoc)
    """The location that `add_op` assigns to ops."""

    @property
    def device(self) -> Device:
        return tuple(make_symbol(DeviceCoordinate(axis)) for axis in range(len(self.grid.shape)))

    def fold_index(self, integer: Integer) -> Integer:
        return int(integer) if are_static(integer) else _fold_device_invariant(integer, self.grid)

    def emit_index(self, integer: Integer) -> SSAValue:
        return super().emit_index(self.fold_index(integer))

    def compute_extent(self, span: Span, size: Integer) -> Integer:
        """Return the device's local size for a dimension of global `size` that `span` splits."""
        if (extent := get_local_size(span, self.grid, size)) is not None:
            return extent
        start, stop = span.get_interval(
            self.grid, size, self.grid.get_position(self.device, span.axes)
        )
        return stop - start

    def compute_local_shape(self, layout: Layout) -> tuple[Integer, ...]:
        return tuple(map(self.compute_extent, layout.spans, layout.shape))

    def add_op[Op: Operation](self, op: Op) -> Op:
        op.location = self.location
        self.insert(op)
        return op

    def emit_constant(self, value: Attribute) -> SSAValue:
        op = arith.ConstantOp.create(properties={"value": value}, result_types=[value.get_type()])  # pyright: ignore[reportAttributeAccessIssue]
        return self.add_op(op).result

    def emit_runtime_check(self, low: Integer, high: Integer, message: str) -> None:
        """Emit an assertion that `low <= high`, unless that is statically true."""
        if not are_static(low, high) or low > high:
            condition = self.add_op(
                arith.CmpiOp(self.emit_index(low), self.emit_index(high), "sle")
            )
            self.add_op(cf.AssertOp(condition, message))

    def emit_cast(self, value: SSAValue, shape: Sequence[Integer | None]) -> SSAValue:
        result_type = build_tensor_type(value.type, shape)
        if value.type == result_type:
            return value
        if (
            isinstance(producer := value.owner, tensor.CastOp)
            and producer.source.type == result_type
        ):
            return producer.source
        return self.add_op(tensor.CastOp(value, result_type)).dest

    def emit_empty(self, element: Attribute, shape: Sequence[Integer]) -> SSAValue:
        shape = [self.fold_index(size) for size in shape]
        return self.add_op(
            tensor.EmptyOp(self.emit_mixed_indices(shape)[1], build_tensor_type(element, shape))
        ).tensor

    def emit_fill(self, scalar: SSAValue, shape: Sequence[Integer]) -> SSAValue:
        empty = self.emit_empty(scalar.type, shape)
        return self.add_op(linalg.ops.FillOp([scalar], [empty], [empty.type])).results[0]

    def emit_extract_slice(
        self,
        value: SSAValue,
        offsets: Sequence[Integer],
        sizes: Sequence[Integer],
        strides: Sequence[Integer] = (),
        dropped_dims: Sequence[int] = (),
    ) -> SSAValue:
        sizes = [self.fold_index(size) for size in sizes]
        operands, properties = self._emit_slice_arguments(offsets, sizes, strides)
        is_full_slice = tuple(sizes) == get_static_shape(value.type) and not any(
            map(self.fold_index, offsets)
        )
        if is_full_slice and not dropped_dims:
            return value
        shape = [size for dim, size in enumerate(sizes) if dim not in dropped_dims]
        if 0 in shape:
            # MLIR allows no offset into an empty dimension.
            return self.emit_empty(value.type, shape)
        op = tensor.ExtractSliceOp.build(
            operands=[value, *operands],
            properties=properties,
            result_types=[build_tensor_type(value.type, shape)],
        )
        return self.add_op(op).result

    def emit_insert_slice(
        self,
        source: SSAValue,
        destination: SSAValue,
        offsets: Sequence[Integer],
        sizes: Sequence[Integer],
        strides: Sequence[Integer],
    ) -> SSAValue:
        sizes = [self.fold_index(size) for size in sizes]
        operands, properties = self._emit_slice_arguments(offsets, sizes, strides)
        op = tensor.InsertSliceOp.build(
            operands=[self.emit_cast(source, sizes), destination, *operands],
            properties=properties,
            result_types=[destination.type],
        )
        return self.add_op(op).result

    def emit_pad(
        self, value: SSAValue, low: Sequence[Integer], high: Sequence[Integer], fill: SSAValue
    ) -> SSAValue:
        low, high = [self.fold_index(n) for n in low], [self.fold_index(n) for n in high]
        if not any(low) and not any(high):
            return value
        shape = [
            n if n is None else n + a + b
            for n, a, b in zip(get_static_shape(value.type), low, high)
        ]
        body = Block([tensor.YieldOp(fill)], arg_types=[INDEX] * len(shape))
        (static_low, dynamic_low), (static_high, dynamic_high) = (
            self.emit_mixed_indices(low),
            self.emit_mixed_indices(high),
        )
        op = tensor.PadOp(
            value,
            dynamic_low,
            dynamic_high,
            Region(body),
            static_low,
            static_high,
            build_tensor_type(value.type, shape),
        )
        return self.add_op(op).result

    def _emit_slice_arguments(
        self, offsets: Sequence[Integer], sizes: Sequence[Integer], strides: Sequence[Integer]
    ) -> tuple[list[list[SSAValue]], dict[str, Attribute]]:
        """Return the dynamic operands and the static properties of a slice op."""
        lists = {"offsets": offsets, "sizes": sizes, "strides": strides or [1] * len(sizes)}
        mixed = {
            name: self.emit_mixed_indices([self.fold_index(n) for n in integers])
            for name, integers in lists.items()
        }
        return [dynamic for _, dynamic in mixed.values()], {
            f"static_{name}": DenseArrayBase.from_list(i64, static)
            for name, (static, _) in mixed.items()
        }
