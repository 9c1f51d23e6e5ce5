"""Conversion of xDSL types to NumPy dtypes and static shapes."""

import ml_dtypes
import numpy as np
from xdsl.dialects import builtin
from xdsl.ir import Attribute

from xdsl_shard.dialects.patches._types import get_element_type
from xdsl_shard.errors import InputError

_DTYPES: dict[Attribute, np.dtype] = {
    builtin.i1: np.dtype(np.bool_),
    builtin.IndexType(): np.dtype(np.int64),
    builtin.bf16: np.dtype(ml_dtypes.bfloat16),
    builtin.f16: np.dtype(np.float16),
    builtin.f32: np.dtype(np.float32),
    builtin.f64: np.dtype(np.float64),
    builtin.ComplexType(builtin.f32): np.dtype(np.complex64),
    builtin.ComplexType(builtin.f64): np.dtype(np.complex128),
}
_DTYPES |= {
    builtin.IntegerType(width, signedness): np.dtype(f"{code}{width // 8}")
    for width in (8, 16, 32, 64)
    for signedness, code in (
        (builtin.Signedness.SIGNLESS, "i"),
        (builtin.Signedness.SIGNED, "i"),
        (builtin.Signedness.UNSIGNED, "u"),
    )
}


def is_narrow_float_type(value_type: Attribute) -> bool:
    """Return True if the element type is f16 or bf16, whose sums accumulate in f32."""
    return get_element_type(value_type) in (builtin.f16, builtin.bf16)


def get_numpy_dtype(value_type: Attribute) -> np.dtype:
    """Return the dtype of a scalar type or a shaped type's elements. Signless maps to signed."""
    element = get_element_type(value_type)
    if (dtype := _DTYPES.get(element)) is None:
        raise InputError(f"element type {element} is not supported")
    return dtype


def get_static_shape(value_type: Attribute) -> tuple[int | None, ...]:
    """Return the shape of a tensor or memref type, with None for `?`, or `()` for a scalar."""
    if not isinstance(value_type, builtin.ShapedType):
        return ()
    return tuple(None if n == builtin.DYNAMIC_INDEX else n for n in value_type.get_shape())
