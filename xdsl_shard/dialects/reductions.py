"""The operator and the identity of each reduction kind, in `arith`, in NumPy and in MPI."""

from dataclasses import dataclass
from math import inf

import numpy as np
from xdsl.dialects.shard import ReductionKind


@dataclass(frozen=True)
class ReductionOperator:
    kind: ReductionKind
    identity: float
    """For integer types, -inf and inf denote the minimum and maximum signed values."""
    ufunc: np.ufunc
    mpi_name: str
    kind_on_i1: ReductionKind
    """The equivalent kind on i1, which wraps on overflow and where signed `true` is -1."""
    integer_op_name: str
    float_op_name: str | None = None

    def get_integer_identity(self, bit_width: int) -> int:
        """Return an integer whose low `bit_width` bits are the identity."""
        sign_bit = 1 << (bit_width - 1)
        return int({-inf: sign_bit, inf: sign_bit - 1}.get(self.identity, self.identity))


_SUM, _PRODUCT = ReductionKind.SUM, ReductionKind.PRODUCT
_MAX, _MIN = ReductionKind.MAX, ReductionKind.MIN
_AND, _OR, _XOR = ReductionKind.BITWISE_AND, ReductionKind.BITWISE_OR, ReductionKind.BITWISE_XOR

OPERATORS = (
    ReductionOperator(_SUM, -0.0, np.add, "MPI_SUM", _XOR, "arith.addi", "arith.addf"),
    ReductionOperator(_PRODUCT, 1.0, np.multiply, "MPI_PROD", _AND, "arith.muli", "arith.mulf"),
    ReductionOperator(_MAX, -inf, np.maximum, "MPI_MAX", _AND, "arith.maxsi", "arith.maximumf"),
    ReductionOperator(_MIN, inf, np.minimum, "MPI_MIN", _OR, "arith.minsi", "arith.minimumf"),
    ReductionOperator(_AND, -1, np.bitwise_and, "MPI_BAND", _AND, "arith.andi"),
    ReductionOperator(_OR, 0, np.bitwise_or, "MPI_BOR", _OR, "arith.ori"),
    ReductionOperator(_XOR, 0, np.bitwise_xor, "MPI_BXOR", _XOR, "arith.xori"),
)

OPERATORS_BY_OP_NAME = {
    name: operator
    for operator in OPERATORS
    for name in (operator.integer_op_name, operator.float_op_name)
    if name
}

_OPERATORS_BY_KIND = {operator.kind: operator for operator in OPERATORS}
_OPERATORS_BY_KIND[ReductionKind.AVERAGE] = _OPERATORS_BY_KIND[_SUM]


def get_operator(kind: ReductionKind, is_i1: bool = False) -> ReductionOperator:
    """Return the binary operator of `kind`. An average uses the sum's, and `generic` has none."""
    operator = _OPERATORS_BY_KIND[kind]
    return _OPERATORS_BY_KIND[operator.kind_on_i1] if is_i1 else operator


def get_mpi_name(operator: ReductionOperator, is_float: bool) -> str:
    """
    Return the name of the MPI operation for `operator`.

    `MPI_MAX` and `MPI_MIN` need not propagate NaN, so floats use user-defined operations.
    """
    user_defined_names = {_MAX: "MAXIMUM", _MIN: "MINIMUM"} if is_float else {}
    return user_defined_names.get(operator.kind, operator.mpi_name)


def supports_dtype(kind: ReductionKind, dtype: np.dtype) -> bool:
    """Return True if a reduction of this kind is defined on `dtype`."""
    if (operator := _OPERATORS_BY_KIND.get(kind)) is None:
        return False
    if dtype.kind == "c":
        return operator.kind in (_SUM, _PRODUCT)
    return dtype.kind in "biu" or operator.float_op_name is not None
