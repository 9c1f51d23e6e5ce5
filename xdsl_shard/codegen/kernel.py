"""Compiled kernels, called individually or as a sequence."""

import ctypes
from collections.abc import Sequence
from functools import cache, cached_property

import numpy as np
from xdsl.dialects import cf
from xdsl.dialects.linalg.abstract_ops import LinalgStructuredOperation

from xdsl_shard.codegen.array_spec import ArraySpec
from xdsl_shard.codegen.body import BodyFlattener
from xdsl_shard.codegen.body_emitter import describe_failure
from xdsl_shard.codegen.llvm_backend import NativeFunction
from xdsl_shard.dialects.locations import describe_op
from xdsl_shard.errors import RunError

_KERNEL_TYPE = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p)
_RUNNER_TYPE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)


class Kernel:
    """
    A native `int32 kernel(void **pointers)`. `pointers` holds the address of element (0, ..., 0) of
    each array, and then that of `scratch_bytes` of scratch memory, which need not be aligned.
    """

    def __init__(self, function: NativeFunction, specs: Sequence[ArraySpec], scratch_bytes: int):
        self.function = function
        self.specs = tuple(specs)
        self.scratch_bytes = scratch_bytes

    @property
    def address(self) -> int:
        """The entry point, valid while this object lives. Access compiles all pending kernels."""
        return self.function.address

    def decode_error(self, code: int, op: LinalgStructuredOperation) -> RunError:
        """
        Return the error for the nonzero `code`. Equal ops share a kernel, so pass the `op` that
        ran.
        """
        flattener = BodyFlattener(op)
        origin = flattener.origins[code - 1]
        if isinstance(origin, cf.AssertOp):
            return RunError(f"{describe_op(origin)}: {origin.msg.data}")
        return RunError(
            f"{describe_op(origin)}: {describe_failure(flattener.instructions[code - 1])}"
        )

    @cached_property
    def _entry_point(self):
        return _KERNEL_TYPE(self.address)

    def __call__(self, *arrays: np.ndarray) -> int:
        """
        Run on `arrays`, which must match `specs`, with new scratch. Return 0 or an error code.
        """
        if len(arrays) != len(self.specs) or not all(
            map(ArraySpec.matches_array, self.specs, arrays)
        ):
            actual = [(array.shape, array.strides, array.dtype) for array in arrays]
            raise ValueError(f"arrays {actual} do not match the kernel's specs {self.specs}")
        scratch = np.empty(self.scratch_bytes, np.uint8)
        addresses = [array.ctypes.data for array in (*arrays, scratch)]
        return self._entry_point((ctypes.c_void_p * len(addresses))(*addresses))


_RUNNER_SOURCE = """
define i64 @SELF(ptr %table, i64 %count, i64 %first) nounwind {
entry:
  br label %head
head:
  %row = phi i64 [%first, %entry], [%next, %run]
  %done = icmp eq i64 %row, %count
  br i1 %done, label %finished, label %run
run:
  %kernel_slot = getelementptr [2 x ptr], ptr %table, i64 %row, i64 0
  %pointers_slot = getelementptr [2 x ptr], ptr %table, i64 %row, i64 1
  %kernel = load ptr, ptr %kernel_slot
  %pointers = load ptr, ptr %pointers_slot
  %code = call i32 %kernel(ptr %pointers)
  %next = add i64 %row, 1
  %passed = icmp eq i32 %code, 0
  br i1 %passed, label %head, label %failed
failed:
  %high = shl i64 %row, 32
  %low = zext i32 %code to i64
  %status = or i64 %high, %low
  ret i64 %status
finished:
  ret i64 0
}
"""


@cache
def _get_runner() -> NativeFunction:
    return NativeFunction(_RUNNER_SOURCE, optimize=False)


class KernelSequence:
    """
    Runs kernels in order in a single native call. Each of `rows` is the address of a kernel and
    that of its pointer table. The caller keeps both alive, and may rewrite the tables.
    """

    def __init__(self, rows: Sequence[tuple[int, int]]):
        self._table = np.array(rows, np.uintp).reshape(-1, 2)
        self._arguments = ctypes.c_void_p(self._table.ctypes.data), ctypes.c_int64(len(rows))
        self._run = _RUNNER_TYPE(_get_runner().address)

    def run_from_row(self, first_row: int = 0) -> tuple[int, int] | None:
        """Run from `first_row` on. Return `(row, code)` of the first kernel to fail, or None."""
        status = self._run(*self._arguments, first_row)
        return divmod(status, 1 << 32) if status else None

    __call__ = run_from_row  # A method call is faster than a call of the instance.
