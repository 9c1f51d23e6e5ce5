"""Emit register-tiled matrix multiplication on strided operands."""

from collections.abc import Iterator
from functools import cache
from math import ceil
from typing import NamedTuple

from xdsl_shard.codegen.emitter import (
    CACHE_LINE_BYTES,
    LlvmEmitter,
    LlvmValue,
    get_byte_width,
    make_constant,
)
from xdsl_shard.codegen.llvm_backend import NativeFunction
from xdsl_shard.codegen.target import get_target
from xdsl_shard.codegen.threads import format_function

TILE_ROW_COUNT = 6

TILE_RUN_LENGTH = 256
"""The products that a tile sums in registers before adding to C. This limits rounding error."""

_StartAndLength = tuple[LlvmValue | int, int]


class MatrixView(NamedTuple):
    pointer: LlvmValue
    row_stride: int
    column_stride: int


def get_tile_column_count(element_type: str) -> int:
    return (
        get_target().cpu.vector_register_count
        // 8
        * get_target().cpu.vector_bytes
        // get_byte_width(element_type)
    )


@cache
def _compile_microkernel(
    element_type: str, row_count: int, column_count: int, packs_b: bool
) -> NativeFunction:
    """
    Return a function that computes C = A B, or C += A B, for one tile of C. The rows of B and C are
    contiguous. Strides are arguments, so that a few microkernels serve every matmul in the process.

    If `packs_b`, the function also copies the rows of B to its `auxiliary` argument. Otherwise it
    prefetches from `auxiliary`, one row per iteration, cycling through eight columns.
    """
    e = LlvmEmitter()
    a, b, c, auxiliary = (LlvmValue(f"%{name}", "ptr") for name in ("a", "b", "c", "other"))
    integer_parameters = [LlvmValue(f"%number{i}", "i64") for i in range(7)]
    (
        a_row_stride,
        a_column_stride,
        b_row_stride,
        c_row_stride,
        auxiliary_row_stride,
        auxiliary_column_stride,
        depth,
    ) = integer_parameters
    accumulates = LlvmValue("%adds", "i1")

    def offset_by_stride(matrix: LlvmValue, index: LlvmValue | int, stride: LlvmValue) -> LlvmValue:
        return e.offset_pointer(matrix, e.emit_binary("mul", stride, index), element_type)

    a_rows = [offset_by_stride(a, i, a_row_stride) for i in range(row_count)]
    c_rows = [offset_by_stride(c, i, c_row_stride) for i in range(row_count)]
    with e.emit_if(accumulates):
        for pointer in c_rows:
            for column in range(0, column_count, CACHE_LINE_BYTES // get_byte_width(element_type)):
                e.emit_prefetch(e.offset_pointer(pointer, column, element_type))
    run_count = e.emit_binary(
        "udiv", e.emit_binary("add", depth, TILE_RUN_LENGTH - 1), TILE_RUN_LENGTH
    )
    with e.emit_loop(run_count) as run_index:
        run_start = e.emit_binary("mul", run_index, TILE_RUN_LENGTH)
        run_accumulates = e.emit_binary("or", accumulates, e.emit_compare("ne", run_index, 0))
        zero = e.emit_select(run_accumulates, make_constant(-0.0, element_type), 0.0)
        sums = [e.create_variable(zero, column_count) for _ in range(row_count)]
        with e.emit_loop(
            e.call_intrinsic("umin", e.emit_binary("sub", depth, run_start), TILE_RUN_LENGTH)
        ) as index:
            k = e.emit_binary("add", run_start, index)
            vector = e.emit_load(offset_by_stride(b, k, b_row_stride), element_type, column_count)
            if packs_b:
                e.emit_store(offset_by_stride(auxiliary, k, auxiliary_row_stride), vector)
            else:
                e.emit_prefetch(
                    offset_by_stride(
                        offset_by_stride(auxiliary, k, auxiliary_row_stride),
                        e.emit_binary("and", index, 7),
                        auxiliary_column_stride,
                    )
                )
            for pointer, total in zip(a_rows, sums):
                scalar = e.emit_load(offset_by_stride(pointer, k, a_column_stride), element_type)
                total.store_value(e.call_intrinsic("fmuladd", scalar, vector, total.load_value()))
        with e.emit_if(run_accumulates):
            for pointer, total in zip(c_rows, sums):
                total.store_value(
                    e.emit_binary(
                        "fadd", e.emit_load(pointer, element_type, column_count), total.load_value()
                    )
                )
        for pointer, total in zip(c_rows, sums):
            e.emit_store(pointer, total.load_value())
    parameters = a, b, c, auxiliary, *integer_parameters, accumulates
    return NativeFunction(format_function("@SELF", parameters, e), e.declarations)


def _emit_panel_loops(
    e: LlvmEmitter, first_row: int, row_count: int
) -> Iterator[tuple[LlvmValue, int]]:
    """
    Emit loops over row panels, and yield `(start, height)`. Heights differ by at most 1, since a
    short tile has too few accumulators to hide FMA latency.
    """
    panel_count = ceil(row_count / TILE_ROW_COUNT)
    min_height, taller_panel_count = divmod(row_count, panel_count)
    for count, height in (
        (taller_panel_count, min_height + 1),
        (panel_count - taller_panel_count, min_height),
    ):
        if count:
            with e.emit_loop(count) as index:
                yield e.emit_binary("add", e.emit_binary("mul", index, height), first_row), height
            first_row += count * height


def emit_tiled_matmul(
    e: LlvmEmitter,
    element_type: str,
    sizes: tuple[int, int, int],
    a: MatrixView,
    b: MatrixView,
    c: MatrixView,
    accumulates: LlvmValue,
) -> None:
    """Emit C = A B, or C += A B if `accumulates`. `sizes` is (rows, columns, depth)."""
    row_count, column_count, depth = sizes
    full_width = get_tile_column_count(element_type)

    def offset_matrix(
        matrix: MatrixView, row: LlvmValue | int, column: LlvmValue | int
    ) -> MatrixView:
        pointer = matrix.pointer
        for index, stride in ((row, matrix.row_stride), (column, matrix.column_stride)):
            pointer = e.offset_pointer(
                pointer, e.emit_binary("mul", make_constant(stride, "i64"), index), element_type
            )
        return matrix._replace(pointer=pointer)

    def emit_tile(
        panel: _StartAndLength,
        strip: _StartAndLength,
        b: MatrixView,
        auxiliary: MatrixView,
        packs_b: bool = False,
    ) -> None:
        (row, height), (column, width) = panel, strip
        pointers = (
            x.pointer
            for x in (offset_matrix(a, row, 0), b, offset_matrix(c, row, column), auxiliary)
        )
        strides = a.row_stride, a.column_stride, b.row_stride, c.row_stride, *auxiliary[1:]
        integer_arguments = (make_constant(value, "i64") for value in (*strides, depth))
        address = _compile_microkernel(element_type, height, width, packs_b).address
        e.call_address(address, "i32", *pointers, *integer_arguments, accumulates)

    if row_count > get_target().gemm_max_unpacked_extent:
        # A panel of A stays in the L1 cache while B is streamed. The next panel is prefetched.
        for panel in _emit_panel_loops(e, 0, row_count):
            next_panel = offset_matrix(a, e.emit_binary("add", *panel), 0)
            prefetched = MatrixView(next_panel.pointer, a.column_stride, a.row_stride)
            for strip in e.emit_chunk_loops(column_count, full_width):
                emit_tile(panel, strip, offset_matrix(b, 0, strip[0]), prefetched)
        return
    # A strip of B stays in the L1 cache instead. Rows with a large stride would evict each other,
    # so the first panel packs them contiguously. The other panels prefetch the next strip.
    should_pack = (
        row_count > TILE_ROW_COUNT and abs(b.row_stride) > get_target().gemm_max_unpacked_stride
    )
    first_height = ceil(row_count / ceil(row_count / TILE_ROW_COUNT)) if should_pack else 0
    line_count = max(1, full_width * get_byte_width(element_type) // CACHE_LINE_BYTES)
    for strip in e.emit_chunk_loops(column_count, full_width):
        b_strip = offset_matrix(b, 0, strip[0])
        if should_pack:
            packed = MatrixView(e.emit_alloca(element_type, full_width, depth), full_width, 1)
            emit_tile((0, first_height), strip, b_strip, packed, packs_b=True)
            b_strip = packed
        for panel in _emit_panel_loops(e, first_height, row_count - first_height):
            # Each panel prefetches a different cache line of each row of the next strip.
            line_index = e.emit_binary(
                "urem", e.emit_binary("udiv", panel[0], TILE_ROW_COUNT - 1), line_count
            )
            column = e.emit_binary(
                "add", e.emit_binary("mul", line_index, full_width // line_count), full_width
            )
            prefetched = offset_matrix(offset_matrix(b, 0, strip[0]), 0, column)._replace(
                column_stride=0
            )
            emit_tile(panel, strip, b_strip, prefetched)
