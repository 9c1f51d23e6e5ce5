"""Kernels that synchronize processes on a shared-memory flag. Each takes the flag and a value."""

from functools import cache

import numpy as np

from xdsl_shard.codegen.array_spec import ArraySpec
from xdsl_shard.codegen.emitter import LlvmEmitter
from xdsl_shard.codegen.kernel import Kernel
from xdsl_shard.codegen.threads import link_stages

_MAX_SPIN_COUNT = 1 << 14
"""A few microseconds. A peer that takes longer may be waiting to be scheduled on this core."""

_FLAG_SPEC = ArraySpec((1,), (1,), np.dtype(np.int64))


@cache
def compile_flag_store() -> Kernel:
    """Return a kernel that stores the value in the flag with release ordering."""
    e = LlvmEmitter()
    e.emit_void(
        f"store atomic {e.emit_load(e.load_argument(1), 'i64')}, {e.load_argument(0)} release, "
        "align 8"
    )
    return Kernel(link_stages([e], optimize=True), (_FLAG_SPEC, _FLAG_SPEC), 0)


@cache
def compile_flag_wait() -> Kernel:
    """Return a kernel that spins until the flag has the value, or returns 1 on timeout."""
    e = LlvmEmitter()
    flag, expected = e.load_argument(0), e.emit_load(e.load_argument(1), "i64")
    with e.emit_loop(_MAX_SPIN_COUNT) as spin_index:
        actual = e.emit_value(f"load atomic i64, {flag} acquire, align 8", "i64")
        e.emit_return_if(e.emit_compare("eq", actual, expected), 0)  # Code 0 is success.
        e.emit_return_if(e.emit_compare("eq", spin_index, _MAX_SPIN_COUNT - 1), 1)
    return Kernel(link_stages([e], optimize=True), (_FLAG_SPEC, _FLAG_SPEC), 0)
