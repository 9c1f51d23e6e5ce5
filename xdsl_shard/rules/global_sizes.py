"""Global tensor sizes, traced to their definitions so that equal dynamic sizes compare equal."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from xdsl.dialects import tensor
from xdsl.dialects.builtin import I64, DenseArrayBase
from xdsl.ir import SSAValue

from xdsl_shard.dialects.element_types import get_numpy_dtype, get_static_shape
from xdsl_shard.dialects.index_builder import fill_dynamic_entries, to_integer
from xdsl_shard.layout.integers import Integer, are_static, make_symbol
from xdsl_shard.layout.loop_nest import DimIndexing, TensorAccess


@dataclass(frozen=True)
class GlobalDim:
    """The symbol key for the global size of dimension `dim` of `value`."""

    value: SSAValue
    dim: int


@dataclass
class GlobalSizes:
    """The global shape of each tensor, with symbolic expressions for dynamic sizes."""

    shapes: dict[SSAValue, tuple[Integer, ...]] = field(default_factory=dict)

    def get_shape(self, value: SSAValue) -> tuple[Integer, ...]:
        if (shape := self.shapes.get(value)) is None:
            shape = self.shapes[value] = self.refine_shape(value, ())
        return shape

    def refine_shape(self, value: SSAValue, sizes: Sequence[Integer | None]) -> tuple[Integer, ...]:
        """
        Return the shape of `value`, with each `?` taken from `sizes`, or a symbol if it has none.
        """
        shape = get_static_shape(value.type)
        if None not in shape:
            return shape
        derived = {dim: size for dim, size in enumerate(sizes) if size is not None}
        return tuple(
            derived.get(dim, make_symbol(GlobalDim(value, dim))) if size is None else size
            for dim, size in enumerate(shape)
        )

    def resolve_integer(self, value: SSAValue) -> Integer:
        """Return `value` as an `Integer`, resolving a `tensor.dim` to the global size."""
        op = value.owner
        if isinstance(op, tensor.DimOp) and are_static(dim := to_integer(op.index)):
            shape = self.get_shape(op.source)
            if 0 <= dim < len(shape):
                return shape[dim]
        return to_integer(value)

    def resolve_mixed_integers(
        self, static: DenseArrayBase[I64], dynamic: Sequence[SSAValue]
    ) -> tuple[Integer, ...]:
        return fill_dynamic_entries(static.get_values(), map(self.resolve_integer, dynamic))

    def build_access(
        self, value: SSAValue, indices: Sequence[DimIndexing], **flags: bool
    ) -> TensorAccess:
        return TensorAccess(
            tuple(indices), self.get_shape(value), get_numpy_dtype(value.type).itemsize, **flags
        )

    def build_result_access(
        self, value: SSAValue, indices: Sequence[DimIndexing], loop_sizes: Sequence[Integer]
    ) -> TensorAccess:
        """Return the access to the op result `value`, whose `?` sizes come from `loop_sizes`."""
        if value not in self.shapes:
            sizes = [loop_sizes[index] if isinstance(index, int) else None for index in indices]
            self.shapes[value] = self.refine_shape(value, sizes)
        return self.build_access(value, indices)
