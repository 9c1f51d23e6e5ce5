"""The description of the machine that code generation and the JIT tune for."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from xdsl_shard.codegen.llvm_backend import HostCpu, get_host_cpu
from xdsl_shard.support.cpu import count_usable_cores, read_configured_thread_count


@dataclass(frozen=True)
class Target:
    """The thread count and the size thresholds. Compiled kernels are cached by their target."""

    thread_count: int = field(
        default_factory=lambda: read_configured_thread_count() or count_usable_cores()
    )
    prefers_blas: bool | None = None
    """If None, large matmuls use BLAS except on AVX-512, where register tiles are faster."""

    work_per_thread: int = 1 << 22
    """Scalar instructions that, once vectorized, take several times as long as a thread start."""
    max_unoptimized_work: int = 1024
    """A kernel of at most this many scalar instructions is not optimized, which compiles faster."""
    min_unrolled_work: int = 1 << 20
    """Scalar instructions that justify the compile time of a longer loop body."""
    max_unrolled_window: int = 64
    """The iterations of a small reduction, such as a pooling window, that are fully unrolled."""
    min_prefetch_bytes: int = 4 << 20
    """Arrays of at least this size are prefetched."""
    min_streaming_store_bytes: int = 16 << 20
    """A destination of this size leaves the cache before it is read, so stores bypass the cache."""

    max_sequential_terms: int = 64
    """An accumulator that receives at most this many terms needs no cascade summation."""
    cascade_run_length: int = 32
    """The terms that a loop nest adds in order before it carries. A power of two."""
    cascade_radix_bits: int = 3
    """Each level of a cascade adds 2 to this power partial sums."""

    gemm_block_rows: int = 4096
    gemm_packed_block_rows: int = 512
    """The rows of a block if A or C is packed, so that the packed copy stays in the cache."""
    gemm_block_columns: int = 256
    gemm_narrow_block_columns: int = 64
    gemm_max_cached_a_bytes: int = 8 << 20
    """An A of at most this size is cheap to reread, so blocks are narrow and deep."""
    gemm_b_block_bytes: int = 256 << 10
    """Fits the level 2 cache."""
    gemm_b_panel_bytes: int = 32 << 10
    """Fits the level 1 cache. The panel stays there only if A has few rows."""
    gemm_min_blas_extent: int = 128
    gemm_max_sequential_depth: int = 16384
    gemm_cascade_run_depth: int = 4096
    """In a deeper sum, a block of C is carried into a cascade after about this many products."""
    gemm_max_unpacked_extent: int = 128
    """With at most this many rows in A, or columns in B, the other operand is not worth packing."""
    gemm_max_unpacked_stride: int = 64
    """Longer strides are often powers of two, which map all elements to the same few cache sets."""

    tiling_min_carried_bytes: int = 12 << 20
    """A loop that carries less than this stays in the cache without temporal tiling."""
    tiling_tile_bytes: int = 32 << 10
    """One tile for each iteration and buffer should fit the level 2 cache together."""
    tiling_min_independent_fraction: float = 0.75
    """The fraction of the tiles that must be able to run before any step that is not tiled."""
    tiling_max_thread_count: int = 3
    """Tiles run on one thread, which is about as fast as this many memory-bound threads."""

    min_aliased_result_bytes: int = 4 << 20
    """A temporary may use the memory of a later result of at least this size."""

    @property
    def cpu(self) -> HostCpu:
        """The host CPU's vector capabilities. The first access loads LLVM."""
        return get_host_cpu()


_target = Target()


def get_target() -> Target:
    return _target


def set_thread_count(thread_count: int) -> None:
    """Limit the threads of kernels that are compiled from now on."""
    global _target
    if thread_count < 1:
        raise ValueError(f"thread_count is {thread_count}, expected at least 1")
    _target = replace(_target, thread_count=thread_count)


@contextmanager
def override_target(**changes: object) -> Iterator[None]:
    """Replace fields of the target within a `with` block, for all threads."""
    global _target
    previous, _target = _target, replace(_target, **changes)
    try:
        yield
    finally:
        _target = previous
