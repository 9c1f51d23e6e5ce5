"""Conversion between interpreter values and the arrays that recorded steps operate on."""

import numpy as np
from xdsl.dialects.builtin import AnyFloat, ComplexType, IndexType, IntegerType, ShapedType
from xdsl.ir import Attribute

from xdsl_shard.dialects.element_types import get_numpy_dtype
from xdsl_shard.errors import InputError
from xdsl_shard.runtime.recording import NotRecordable


def get_array_dtype(value_type: Attribute) -> np.dtype:
    """Return the dtype of arrays for `value_type`. Raise `NotRecordable` for an opaque type."""
    try:
        return get_numpy_dtype(value_type)
    except InputError:
        raise NotRecordable from None


def as_array(value: object, value_type: Attribute) -> np.ndarray:
    return (
        value if isinstance(value, np.ndarray) else np.asarray(value, get_array_dtype(value_type))
    )


def from_array(array: np.ndarray, value_type: Attribute) -> object:
    if isinstance(value_type, ShapedType):
        return array
    return int(array) if isinstance(value_type, IndexType) else array[()]


def is_scalar_type(value_type: Attribute) -> bool:
    return isinstance(value_type, IndexType | IntegerType | AnyFloat | ComplexType)
