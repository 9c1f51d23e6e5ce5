"""Execute one device's program. Each trace segment is recorded once and then replayed."""

from collections.abc import Sequence

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.interpreter import (
    InterpreterFunctions,
    PythonValues,
    ReturnedValues,
)
from xdsl.ir import Operation, Region, SSAValue
from xdsl.utils.scoped_dict import ScopedDict

from xdsl_shard.analysis.liveness import OpLiveness
from xdsl_shard.dialects.element_types import get_numpy_dtype, get_static_shape
from xdsl_shard.dialects.locations import describe_op
from xdsl_shard.errors import InputError, RunError, format_error_message
from xdsl_shard.jit import trace_control
from xdsl_shard.jit.interpreter import TracingInterpreter
from xdsl_shard.jit.segment import TraceSegment, compute_input_signature, record_segment
from xdsl_shard.jit.values import from_array, is_scalar_type
from xdsl_shard.reference import find_unsupported_ops
from xdsl_shard.support.garbage_collection import pause_gc

_MAX_SEGMENT_VERSIONS = 16
"""The number of recordings cached per segment, for inputs of different shapes and strides."""


class Executor(TracingInterpreter):
    """
    Calls a function of a per-device module, which must not be modified afterwards.

    `functions` extend or override the NumPy reference implementations. `like` is another executor
    of the same module, whose analysis and constants are shared. With `replay=False`, each op is a
    separate trace segment, and loops and calls are interpreted. `tile=False` disables temporal
    tiling.
    """

    def __init__(
        self,
        module: ModuleOp,
        entry: str | None = None,
        functions: Sequence[InterpreterFunctions] = (),
        *,
        like: Executor | None = None,
        replay: bool = True,
        tile: bool = True,
    ) -> None:
        super().__init__(module, entry, functions, like, replay, tile)
        self._segments: dict[Operation | None, list[TraceSegment]] = {}
        self._fast_path: tuple[TraceSegment, list[int]] | None = None
        self._fast_path_signature: object = None
        if like is None and (unsupported := find_unsupported_ops(module, self)):
            raise InputError(f"{describe_op(unsupported[0])}: this op cannot be run")

    def __call__(self, *arrays: object) -> PythonValues:
        """Call the entry function. Its results alias no other array that the caller holds."""
        return tuple(self.call_with_arrays(list(map(np.asarray, arrays)), arrays))

    def call_with_arrays(
        self, arrays: Sequence[np.ndarray], originals: Sequence[object] | None = None
    ) -> Sequence[object]:
        """Call the entry function. `originals` are the arguments before conversion to `arrays`."""
        if (
            self._fast_path is not None
            and compute_input_signature(arrays) == self._fast_path_signature
        ):
            segment, argument_indices = self._fast_path
            return segment.run([arrays[index] for index in argument_indices])
        try:
            results = self.call_op(self.entry, self._validate_arguments(originals or arrays))
        except RecursionError as error:
            raise RunError(f"{describe_op(self.entry)}: {format_error_message(error)}") from None
        self._cache_fast_path(arrays)
        return results

    def _cache_fast_path(self, arguments: Sequence[np.ndarray]) -> None:
        """If the function is one segment, cache it for calls with the signature of `arguments`."""
        block = self.entry.body.blocks[0]
        versions = self._segments.get(block.first_op)
        dtypes_match = all(
            a.dtype == get_numpy_dtype(v.type) for a, v in zip(arguments, block.args)
        )
        if versions and dtypes_match and versions[0].op_count == len(self.get_lifetimes(block)):
            argument_indices: dict[SSAValue, int] = {value: value.index for value in block.args}
            self._fast_path = versions[0], [argument_indices[value] for value in versions[0].inputs]
            self._fast_path_signature = compute_input_signature(arguments)

    def listing(self) -> list[str]:
        """Return one line per recorded step, with a blank line after each trace segment."""
        latest = (versions[0] for versions in self._segments.values())
        return [line for s in latest if s.replay.listing for line in (*s.replay.listing, "")]

    def _validate_arguments(self, arrays: Sequence[object]) -> PythonValues:
        """
        Check `arrays` against the entry function's types and return them as interpreter values.
        """
        parameters = self.entry.args
        if len(arrays) != len(parameters):
            raise InputError(
                f"{describe_op(self.entry)}: expected {len(parameters)} arguments, but got "
                f"{len(arrays)}"
            )
        values: list[object] = []
        for parameter, argument in zip(parameters, arrays):
            dtype, shape = get_numpy_dtype(parameter.type), get_static_shape(parameter.type)
            array = np.asarray(argument, dtype if is_scalar_type(parameter.type) else None)
            shape_matches = array.ndim == len(shape) and all(
                a in (None, b) for a, b in zip(shape, array.shape)
            )
            if not shape_matches or array.dtype != dtype:
                raise InputError(
                    f"{describe_op(self.entry)}: argument {parameter.index} is {array.dtype} of "
                    f"shape {array.shape}, expected {parameter.type}"
                )
            values.append(from_array(array, parameter.type))
        return tuple(values)

    def run_ssacfg_region(
        self, region: Region, args: PythonValues, name: str = "unknown"
    ) -> PythonValues:
        block = region.first_block
        if self._inside_op or block is None or block is not region.last_block:
            return super().run_ssacfg_region(region, args, name)
        outer, scope = self._ctx, dict[SSAValue, object](zip(block.args, args))
        self._ctx = ScopedDict(outer, name=name, local_scope=scope)
        try:
            return self._run_block(self.get_lifetimes(block), scope)
        finally:
            self._ctx = outer

    def _run_block(self, entries: list[OpLiveness], scope: dict[SSAValue, object]) -> PythonValues:
        op_index = 0
        while op_index < len(entries):
            segment = self._get_or_record_segment(entries, op_index)
            if not segment.op_count:
                if (returned := self._interpret_op(entries[op_index], scope)) is not None:
                    return returned
                op_index += 1
                continue
            op_index += segment.op_count
            if op_index == len(entries):
                return tuple(segment.run(self.get_arrays(segment.inputs)))
            scope.update(
                zip((v for v, _ in segment.outputs), segment.run(self.get_arrays(segment.inputs)))
            )
            for value in segment.dead_values:
                scope.pop(value, None)
        return ()

    def _interpret_op(
        self, entry: OpLiveness, scope: dict[SSAValue, object]
    ) -> PythonValues | None:
        """
        Interpret an op at a graph break. Return the returned values of a terminator, else None.
        """
        op = entry.op
        self._inside_op = type(op) not in trace_control.TRACE_RULES
        try:
            results, terminator = self._run_op(op, self.get_values(op.operands))
        finally:
            self._inside_op = False
        scope.update(zip(op.results, results))
        for value in (*entry.consumed, *entry.dead_after):
            scope.pop(value, None)
        return terminator.values if isinstance(terminator, ReturnedValues) else None

    def _get_or_record_segment(self, entries: list[OpLiveness], op_index: int) -> TraceSegment:
        versions = self._segments.setdefault(entries[op_index].op, [])
        for index, segment in enumerate(versions):
            if compute_input_signature(self.get_arrays(segment.inputs)) == segment.signature:
                versions.insert(0, versions.pop(index))
                return segment
        if len(versions) == _MAX_SEGMENT_VERSIONS:
            versions.pop()
            self.pool.clear_free_lists()
        with pause_gc():
            versions.insert(0, record_segment(self, entries, op_index))
        return versions[0]
