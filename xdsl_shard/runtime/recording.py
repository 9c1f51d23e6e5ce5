"""
The interface through which an op implementation separates its setup from a replayable step.

An `Executor` first traces ops on placeholders: arrays with a shape, strides and dtype but no
contents. An implementation marked `recordable` runs during tracing. It may create views of its
arrays, but must access their contents only through the `Recorder`:

    @recordable
    @impl(NegateOp)
    def run_negate(self, interpreter, op, args):
        recorder = recorder_of(interpreter)
        result = recorder.empty(args[0].shape, args[0].dtype)
        recorder.step(lambda x, out: partial(np.negative, x, out), args[0], result)
        return (result,)

The same code runs on a base `Interpreter`, where arrays are concrete and steps run eagerly.

- Scalar operands are always concrete. If one is data-dependent, the op is interpreted on each call.
- An op that records no step is setup or a view. With constant operands it runs only once.
- A result that represents memory, such as a pointer, is the array itself or a tuple that holds it.
"""

from collections.abc import Callable, Sequence

import numpy as np
from xdsl.interpreter import Interpreter

from xdsl_shard.codegen import Kernel
from xdsl_shard.runtime.accumulation import reduce_arrays

Step = Callable[[], object]
StepFactory = Callable[..., Step]


class NotRecordable(Exception):
    """A graph break: the op requires run-time values, so it is interpreted on each call."""


def recordable[Implementation: Callable[..., object]](
    implementation: Implementation,
) -> Implementation:
    """Mark `implementation` as able to run on placeholders. Apply this above `@impl`."""
    vars(implementation)["recordable"] = True
    return implementation


class Recorder:
    """Runs every operation eagerly on concrete arrays. The `Tracer` subclass records it instead."""

    def empty(self, shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
        """Return an uninitialized C-contiguous array for steps to write."""
        return np.empty(shape, dtype)

    def step(
        self, prepare: StepFactory, *arrays: np.ndarray, accessed_views: Sequence[np.ndarray] = ()
    ) -> None:
        """
        Run `prepare(*arrays)()`. `arrays` must list every array that the step reads or writes.

        `prepare` receives concrete arrays of the same shapes and strides, and is called again
        whenever an address changes, so it must neither communicate nor read their contents. Memory
        may be reused after the last step that lists it, so a wait must list the arrays of its
        transfer.

        If the step accesses only some views of `arrays`, list those in `accessed_views`. Temporal
        tiling may then reorder work on the remainder across the step.
        """
        prepare(*arrays)()

    def try_kernel(
        self, compile_kernel: Callable[[], Kernel], fallback: Step, *arrays: np.ndarray
    ) -> None:
        """
        Run `fallback`. A tracer runs the kernel on `arrays` first, and `fallback` if that fails.
        """
        fallback()

    def combine_arrays(
        self, op_name: str | None, function: Callable[..., object], *arrays: np.ndarray
    ) -> None:
        """
        Reduce `arrays[:-1]` into `arrays[-1]`, as `reduce_arrays` does with `function`.

        If `op_name` is set, it names the `arith` op equivalent to `function(left, right, out=out)`.
        """
        reduce_arrays(function, arrays[:-1], arrays[-1])

    def copy(self, source: np.ndarray, destination: np.ndarray, in_order: bool = False) -> None:
        """
        Broadcast `source` into `destination`. They must not overlap.

        With `in_order`, the copy is never reordered with other steps, as shared memory requires.
        """
        np.copyto(destination, source)

    def require_static(self, array: np.ndarray) -> np.ndarray:
        """Return `array` for immediate reading. Raise `NotRecordable` if it is a placeholder."""
        return array

    def make_writable(self, array: np.ndarray) -> np.ndarray:
        """
        Return the operand `array`, with its strides, if it can be updated in place, else a copy.
        """
        return self.clone_array(array)

    def pad_in_place(self, array: np.ndarray, widths: tuple[tuple[int, int], ...]) -> np.ndarray:
        """
        Return the operand `array` with uninitialized padding. Only the padding may be written.

        `widths` gives the low and high padding of each dimension. Where possible, the tracer avoids
        a copy by reserving the padding when `array` is allocated.
        """
        return np.pad(array, widths, "empty") if array.ndim else array

    def make_contiguous(self, array: np.ndarray) -> np.ndarray:
        """Return `array` if it is C-contiguous, else a C-contiguous copy."""
        return array if array.flags.c_contiguous else self.clone_array(array)

    def clone_array(self, array: np.ndarray) -> np.ndarray:
        """Return a C-contiguous copy of `array`."""
        result = self.empty(array.shape, array.dtype)
        self.copy(array, result)
        return result


_EAGER_RECORDER = Recorder()


def recorder_of(interpreter: Interpreter) -> Recorder:
    return getattr(interpreter, "recorder", _EAGER_RECORDER)
