"""The compile-time description of a kernel's array arguments."""

from dataclasses import dataclass
from functools import cache
from math import prod

import numpy as np


class UnsupportedKernelError(Exception):
    """No native code can be generated for this op. The NumPy reference can still run it."""


@dataclass(frozen=True)
class ArraySpec:
    """
    The shape, strides and dtype of an array. Strides are in elements, and may be 0 or negative.
    """

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype

    @staticmethod
    def from_array(array: np.ndarray) -> ArraySpec:
        itemsize = array.itemsize
        if any(stride % itemsize for stride, n in zip(array.strides, array.shape) if n > 1):
            raise UnsupportedKernelError(
                f"strides {array.strides} are not multiples of {itemsize} bytes"
            )
        return ArraySpec(array.shape, tuple(s // itemsize for s in array.strides), array.dtype)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def element_type(self) -> str:
        return get_llvm_type(self.dtype)

    def matches_array(self, array: np.ndarray) -> bool:
        if (array.shape, array.dtype) != (self.shape, self.dtype):
            return False
        strides = zip(self.shape, self.strides, array.strides)
        return not array.size or all(n == 1 or a * array.itemsize == b for n, a, b in strides)


@cache
def get_llvm_type(dtype: np.dtype) -> str:
    """Return the name of the LLVM scalar type for `dtype`."""
    float_types = {"bfloat16": "bfloat", "float16": "half", "float32": "float", "float64": "double"}
    if dtype.isnative:
        if dtype.kind in "biu":
            return "i1" if dtype.kind == "b" else f"i{8 * dtype.itemsize}"
        if dtype.name in float_types:
            return float_types[dtype.name]
    raise UnsupportedKernelError(f"unsupported element type {dtype}")
