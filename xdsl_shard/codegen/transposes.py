"""Transpose small tiles in registers, so that a loop can load a strided column contiguously."""

from xdsl_shard.codegen.emitter import LlvmEmitter, LlvmValue, get_byte_width
from xdsl_shard.codegen.target import get_target

PANEL_HEIGHT = 8
STRIP_LENGTH = 64
"""This many source rows stay in the cache and the TLB from one panel to the next."""


def emit_panel_transpose(
    e: LlvmEmitter,
    source: LlvmValue,
    stride: int,
    buffer: LlvmValue,
    element_type: str,
    height: int,
    length: int,
) -> None:
    """Emit `buffer[i * STRIP_LENGTH + j] = source[i + j * stride]` for i < height, j < length."""
    tile_size = min(PANEL_HEIGHT, get_target().cpu.vector_bytes // get_byte_width(element_type))
    for row, row_count in e.emit_chunk_loops(height, tile_size):
        for column, column_count in e.emit_chunk_loops(length, tile_size):
            tile_pointer = e.offset_pointer(
                source,
                e.emit_binary("add", e.emit_binary("mul", column, stride), row),
                element_type,
            )
            vectors = [
                e.emit_load(
                    e.offset_pointer(tile_pointer, j * stride, element_type),
                    element_type,
                    row_count,
                )
                for j in range(column_count)
            ]
            tile_pointer = e.offset_pointer(
                buffer,
                e.emit_binary("add", e.emit_binary("mul", row, STRIP_LENGTH), column),
                element_type,
            )
            for i, vector in enumerate(_transpose_vectors(e, vectors, tile_size)[:row_count]):
                e.emit_store(e.offset_pointer(tile_pointer, i * STRIP_LENGTH, element_type), vector)


def _transpose_vectors(e: LlvmEmitter, vectors: list[LlvmValue], tile_size: int) -> list[LlvmValue]:
    """
    Pad `vectors` to a square of `tile_size`, and transpose it. Each round swaps the off-diagonal
    blocks of every 2 x 2 group of blocks.
    """
    vectors = [e.resize_vector(vector, tile_size) for vector in vectors]
    vectors += vectors[-1:] * (tile_size - len(vectors))
    block_size = tile_size
    while block_size := block_size // 2:
        upper = [
            tile_size + lane - block_size if lane & block_size else lane
            for lane in range(tile_size)
        ]
        lower = [lane + block_size for lane in upper]
        for i in (i for i in range(tile_size) if not i & block_size):
            a, b = vectors[i], vectors[i + block_size]
            vectors[i] = e.shuffle_lanes(a, upper, b)
            vectors[i + block_size] = e.shuffle_lanes(a, lower, b)
    return vectors
