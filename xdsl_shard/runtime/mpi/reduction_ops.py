"""Reduction operations as NumPy functions, and as predefined MPI ops where those are exact."""

from collections.abc import Callable
from functools import cache

import numpy as np
from mpi4py import MPI

from xdsl_shard.dialects.reductions import (
    OPERATORS,
    get_mpi_name,
)
from xdsl_shard.runtime import min_max
from xdsl_shard.runtime.accumulation import NARROW_FLOAT_DTYPES
from xdsl_shard.runtime.mpi.communicators import free_at_exit

Combiner = Callable[..., object]
"""Called as `combine(left, right, out=array)`, where `out` may alias either operand."""


COMBINERS: dict[str, Combiner] = {
    **{operator.mpi_name: operator.ufunc for operator in OPERATORS},
    "MPI_LAND": np.logical_and,
    "MPI_LOR": np.logical_or,
    "MPI_LXOR": np.logical_xor,
    "MAXIMUM": min_max.maximum,
    "MINIMUM": min_max.minimum,
}

# Open MPI 4's vectorised sums saturate on narrower integers, and some libraries compare unsigned
# ones as signed.
_NATIVE_TYPES = {
    np.dtype(np.float32): MPI.FLOAT,
    np.dtype(np.float64): MPI.DOUBLE,
    np.dtype(np.int32): MPI.INT32_T,
    np.dtype(np.int64): MPI.INT64_T,
}


_FLOAT_OP_NAMES = {get_mpi_name(operator, True): operator.float_op_name for operator in OPERATORS}
_SIGNED_OP_NAMES = {operator.mpi_name: operator.integer_op_name for operator in OPERATORS}


def get_arith_op_name(reduction_name: str, dtype: np.dtype) -> str | None:
    """Return the `arith` op that implements `reduction_name` on `dtype`, or None if none does."""
    dtype_kind = "f" if dtype in NARROW_FLOAT_DTYPES else dtype.kind
    return {"f": _FLOAT_OP_NAMES, "i": _SIGNED_OP_NAMES}.get(dtype_kind, {}).get(reduction_name)


def get_mpi_handles(reduction_name: str, dtype: np.dtype) -> tuple[MPI.Datatype, MPI.Op]:
    """Return the MPI datatype and op that implement `reduction_name` on `dtype`."""
    if reduction_name.startswith("MPI_") and dtype in _NATIVE_TYPES:
        return _NATIVE_TYPES[dtype], getattr(MPI, reduction_name.removeprefix("MPI_"))
    return _create_opaque_datatype(dtype), _create_user_op(reduction_name)


@cache
def _create_opaque_datatype(dtype: np.dtype) -> MPI.Datatype:
    datatype = MPI.BYTE.Create_contiguous(dtype.itemsize).Commit()
    datatype.name = dtype.name
    free_at_exit(datatype)
    return datatype


@cache
def _create_user_op(reduction_name: str) -> MPI.Op:
    """Create one op for all element types, since mpi4py allows only 32 user ops per process."""

    @np.errstate(all="ignore")
    def reduce_buffers(left: MPI.buffer, right: MPI.buffer, datatype: MPI.Datatype) -> None:
        first, second = (np.asarray(memory).view(datatype.name) for memory in (left, right))
        COMBINERS[reduction_name](first, second, out=second)

    # Declared non-commutative, so that every rank combines the same operands in the same order.
    operation = MPI.Op.Create(reduce_buffers, commute=False)  # pyright: ignore[reportArgumentType]
    free_at_exit(operation)
    return operation
