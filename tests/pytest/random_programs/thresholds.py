"""Lowers the target's size thresholds, so that small programs take the paths of large ones."""

from xdsl_shard.codegen.target import override_target


def use_low_thresholds():
    """
    Return a context in which small programs use the optimizations meant for large ones.

    These are threads, vectors, streaming stores, blocking, cascaded sums, temporal tiling and
    aliased results.
    """
    return override_target(
        work_per_thread=20,
        max_unoptimized_work=0,
        cascade_radix_bits=1,
        max_sequential_terms=3,
        cascade_run_length=2,
        min_unrolled_work=200,
        min_prefetch_bytes=0,
        min_streaming_store_bytes=0,
        max_unrolled_window=4,
        gemm_block_rows=12,
        gemm_packed_block_rows=7,
        gemm_block_columns=9,
        gemm_narrow_block_columns=5,
        gemm_b_block_bytes=2048,
        gemm_b_panel_bytes=1024,
        gemm_max_sequential_depth=20,
        gemm_cascade_run_depth=8,
        gemm_max_unpacked_extent=4,
        gemm_max_unpacked_stride=4,
        tiling_min_carried_bytes=0,
        tiling_tile_bytes=32,
        tiling_min_independent_fraction=0,
        min_aliased_result_bytes=0,
        thread_count=3,
    )
