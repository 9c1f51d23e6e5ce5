"""Emit calls to the BLAS library that NumPy is linked with."""

import ctypes
from functools import cache
from importlib import import_module

from xdsl_shard.codegen.emitter import LlvmEmitter, LlvmValue, make_constant
from xdsl_shard.codegen.microkernel import MatrixView

# The 64-bit interfaces of NumPy's wheels, on OpenBLAS and on Accelerate, and of other builds.
_SYMBOL_PATTERNS = ("scipy_cblas_{}64_", "cblas_{}$NEWLAPACK$ILP64", "cblas_{}64_")
_ROW_MAJOR, _NO_TRANSPOSE, _TRANSPOSE = 101, 111, 112


@cache
def find_gemm_address(element_type: str) -> int | None:
    """
    Return the address of `sgemm` or `dgemm`, or None. A symbol lookup in NumPy's extension module
    also searches its shared library dependencies.
    """
    library = ctypes.CDLL(import_module("numpy._core._multiarray_umath").__file__)
    for pattern in _SYMBOL_PATTERNS:
        name = pattern.format("sgemm" if element_type == "float" else "dgemm")
        if function := getattr(library, name, None):
            return ctypes.cast(function, ctypes.c_void_p).value
    return None


def is_blas_layout(row_count: int, column_count: int, row_stride: int, column_stride: int) -> bool:
    is_row_major = column_stride == 1 and row_stride >= column_count
    return is_row_major or (row_stride == 1 and column_stride >= row_count)


def emit_blas_matmul(
    e: LlvmEmitter,
    element_type: str,
    sizes: tuple[int, int, int],
    a: MatrixView,
    b: MatrixView,
    c: MatrixView,
    accumulates: LlvmValue,
) -> None:
    """Emit C = A B, or C += A B if `accumulates`. `sizes` is (rows, columns, depth)."""

    def get_matrix_arguments(matrix: MatrixView) -> tuple[LlvmValue, LlvmValue]:
        return matrix.pointer, make_constant(max(matrix.row_stride, matrix.column_stride), "i64")

    flags = [_ROW_MAJOR, *(_NO_TRANSPOSE if x.column_stride == 1 else _TRANSPOSE for x in (a, b))]
    e.call_address(
        find_gemm_address(element_type) or 0,
        "void",
        *(make_constant(flag, "i32") for flag in flags),
        *(make_constant(size, "i64") for size in sizes),
        make_constant(1.0, element_type),
        *get_matrix_arguments(a),
        *get_matrix_arguments(b),
        e.emit_cast("uitofp", accumulates, element_type),
        *get_matrix_arguments(c),
    )
