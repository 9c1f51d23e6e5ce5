"""Conversion between constant attributes and NumPy arrays."""

import math

import numpy as np
from xdsl.dialect_interfaces.op_asm import OpAsmDialectInterface
from xdsl.dialects.builtin import (
    Builtin,
    BytesAttr,
    DenseIntOrFPElementsAttr,
    DenseResourceAttr,
    RankedStructure,
    ShapedType,
)
from xdsl.ir import Attribute

from xdsl_shard.dialects.element_types import get_numpy_dtype
from xdsl_shard.errors import InputError

_ALIGNMENT_BYTES = 4
"""The size of the alignment field at the start of a resource blob."""


def get_resource_interface() -> OpAsmDialectInterface:
    """Return xDSL's process-wide store of `dense_resource` data."""
    interface = Builtin.get_interface(OpAsmDialectInterface)
    assert interface is not None
    return interface


def _read_resource_bytes(attribute: DenseResourceAttr) -> bytes:
    key = attribute.resource_handle.data
    if not (text := get_resource_interface().lookup(key)):
        raise InputError(f"the file has no data for dense_resource<{key}>")
    try:
        return bytes.fromhex(text[2 + 2 * _ALIGNMENT_BYTES :])
    except ValueError:
        raise InputError(f"the data of dense_resource<{key}> is not hexadecimal") from None


def to_constant_array(attribute: Attribute) -> np.ndarray:
    """Return the elements of a `dense` or `dense_resource` attribute as a read-only array."""
    if isinstance(attribute, DenseIntOrFPElementsAttr):
        data = attribute.data.data
    elif isinstance(attribute, DenseResourceAttr):
        data = _read_resource_bytes(attribute)
    else:
        raise InputError(f"a constant of kind {attribute.name} is not supported")
    array_type: ShapedType = attribute.type
    dtype, shape = get_numpy_dtype(array_type), array_type.get_shape()
    if len(data) != (byte_count := math.prod(shape) * dtype.itemsize):
        raise InputError(f"{array_type} constant has {len(data)} bytes, expected {byte_count}")
    if dtype == np.bool_:
        data = (np.frombuffer(data, np.uint8) != 0).tobytes()
    return np.frombuffer(data, dtype).reshape(shape)


def build_dense_attribute(
    array: np.ndarray, array_type: RankedStructure
) -> DenseIntOrFPElementsAttr:
    """Return a dense attribute that contains `array`, cast and broadcast to `array_type`."""
    array = np.broadcast_to(np.asarray(array, get_numpy_dtype(array_type)), array_type.get_shape())
    if array.dtype == np.bool_:  # xDSL stores `true` as -1.
        array = -array.astype(np.int8)
    return DenseIntOrFPElementsAttr(array_type, BytesAttr(array.tobytes()))  # pyright: ignore[reportArgumentType]
