"""A program compiled for one set of argument shapes, with the executors that run it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import MemRefType, ModuleOp
from xdsl.interpreter import InterpreterFunctions
from xdsl.ir import Attribute

from xdsl_shard.analysis.uniformity import (
    has_external_messages,
    has_uniform_control_flow,
    is_lockstep,
    label_collectives,
)
from xdsl_shard.api.pipeline import Pipeline
from xdsl_shard.api.sharded_array import ShardedArray
from xdsl_shard.dialects.element_types import get_numpy_dtype, get_static_shape
from xdsl_shard.dialects.functions import entry_function
from xdsl_shard.dialects.locations import describe_op
from xdsl_shard.errors import InputError
from xdsl_shard.interpreters.executor import Executor
from xdsl_shard.layout import Grid, Layout, Span
from xdsl_shard.layout.integers import are_static, make_symbol
from xdsl_shard.runtime.job import get_coordinator
lazy from xdsl_shard.interpreters.mpi import MpiFunctions
lazy from xdsl_shard.interpreters.path_recording import PathFunctions, insert_path_recording
lazy from xdsl_shard.interpreters.shard import ShardFunctions
lazy from xdsl_shard.runtime.simulator import Simulator
lazy from xdsl_shard.transforms.shard_to_mpi import ConvertShardToMPIPass

if TYPE_CHECKING:
    from mpi4py import MPI


_MEMREF_READS = ("memref.load", "memref.dim")


class Executable:
    """The result of compiling a `Program` for one set of argument shapes."""

    def __init__(self, pipeline: Pipeline, grid: Grid, comm: MPI.Comm | None) -> None:
        self.options = pipeline.options
        self.module: ModuleOp = pipeline.lower_to("optimized")
        """The per-device IR, with `shard` collectives."""
        self.function = entry_function(self.module, self.options.entry)
        self.fallbacks = pipeline.partitioning.fallbacks
        self.grid, self.comm = grid, comm
        function_type = self.function.function_type
        signature = pipeline.partitioning.signatures.get(self.function.sym_name.data)
        interned: dict[tuple[Layout, np.dtype], Layout] = {}

        def intern_layouts(
            value_types: Sequence[Attribute], partitioned: Sequence[Layout | None]
        ) -> list[Layout | None]:
            """Intern layouts by value and dtype, so that a call can compare them with `is`."""
            if self.options.spmd:
                return [None] * len(value_types)
            replicated = [
                Layout.split(
                    grid, [make_symbol(None) if n is None else n for n in get_static_shape(t)]
                )
                for t in value_types
            ]
            layouts = [
                replace(a, grid=grid) if a else b
                for a, b in zip(partitioned or [None] * len(value_types), replicated)
            ]
            return [
                interned.setdefault((x, get_numpy_dtype(t)), x)
                for x, t in zip(layouts, value_types)
            ]

        self.argument_layouts = intern_layouts(
            function_type.inputs.data, signature.arguments if signature else ()
        )
        self.result_layouts = intern_layouts(
            function_type.outputs.data, signature.results if signature else ()
        )
        self._has_dynamic_results = not all(x is None or x.is_static for x in self.result_layouts)
        self.copied_argument_indices = [
            argument.index
            for argument in self.function.args
            if isinstance(argument.type, MemRefType)
            and any(use.operation.name not in _MEMREF_READS for use in argument.uses)
        ]
        """
        The memref arguments that the function may write. Each call copies them for each device.
        """

    @cached_property
    def simulator(self) -> Simulator:
        """The simulator that runs all devices if `comm` is None."""
        # `cached_property` has no lock, and concurrent first calls must get the same simulator.
        return vars(self).setdefault("simulator", Simulator(self.grid))

    @cached_property
    def has_fixed_path(self) -> bool:
        """True if every call executes the same communication ops, for any arguments."""
        return has_uniform_control_flow(self.function)

    @cached_property
    def _is_monitored(self) -> bool:
        """
        True if the deadlock monitor is enabled.

        A partitioned program does not need it, because all its devices branch on the same values.
        """
        return self.options.spmd and self.options.use_monitor and not is_lockstep(self.function)

    @cached_property
    def is_coordinated(self) -> bool:
        """False if `mpi.send` or `mpi.recv` may have a peer that does not call the program."""
        return self.options.use_monitor or not has_external_messages(self.function)

    @cached_property
    def _mpi_functions(self) -> MpiFunctions:
        assert self.comm is not None
        return MpiFunctions(self.comm, self.options.use_shared_memory, self._is_monitored)

    @cached_property
    def executors(self) -> list[Executor]:
        """The executor of each device in this process."""
        if self.comm is not None:
            module = self.module.clone()
            if self._is_monitored:
                label_collectives(module)
            functions: list[InterpreterFunctions] = [self._mpi_functions]
            if not (self.options.spmd or self.has_fixed_path):
                indices = insert_path_recording(module, self.function.sym_name.data)
                functions.append(PathFunctions(self._mpi_functions.comm_cache.coordinator, indices))
            ConvertShardToMPIPass().apply(Context(), module)
            return [self.options.create_executor(module, functions)]
        for op in self.module.walk():
            if op.dialect_name() == "mpi":
                raise InputError(
                    f"{describe_op(op)}: the simulator cannot run `mpi` ops; "
                    "pass --backend mpi, or `comm` in Python"
                )
        executors: list[Executor] = []
        for device in range(self.grid.size):
            like = executors[0] if executors else None
            shard_functions = ShardFunctions(self.simulator, device)
            executors.append(self.options.create_executor(self.module, [shard_functions], like))
        return executors

    def run(self, arguments: Sequence[ShardedArray]) -> tuple[ShardedArray, ...]:
        """Run on `arguments`, which must have `argument_layouts`, and return the results."""
        if self.comm is not None:
            return self.run_on_rank([argument.aliased_shards[self._rank] for argument in arguments])
        executors = self.executors
        if self.copied_argument_indices:
            arguments = _copy_arguments(arguments, self.copied_argument_indices)
        device_results = self.simulator.run(
            lambda d: executors[d](*[a.aliased_shards[d] for a in arguments])
        )
        results = [
            ShardedArray(
                layout, {d: np.asarray(values[i]) for d, values in enumerate(device_results)}
            )
            for i, layout in enumerate(self.result_layouts)
        ]
        if self._has_dynamic_results:
            _resolve_result_layouts(results)
        return tuple(results)

    def run_on_rank(
        self, shards: list[np.ndarray], identifier: int = 0
    ) -> tuple[ShardedArray, ...]:
        """
        Run on this rank's `shards`, and return the results.

        The results get consecutive identifiers starting at `identifier`, unless it is 0.
        """
        for index in self.copied_argument_indices:
            shards[index] = shards[index].copy()
        values = self.executors[0].call_with_arrays(shards)
        if self._is_monitored:
            self._mpi_functions.finish()
        comm, rank, results = self.comm, self._rank, []
        for layout, value in zip(self.result_layouts, values):
            results.append(result := ShardedArray(layout, {rank: np.asarray(value)}, comm))
            if identifier:
                result.identifier = identifier
                identifier += 1
        if self._has_dynamic_results:
            _resolve_result_layouts(results)
        return tuple(results)

    @cached_property
    def _rank(self) -> int:
        return 0 if self.comm is None else self.comm.rank


def _copy_arguments(arguments: Sequence[ShardedArray], indices: list[int]) -> list[ShardedArray]:
    copies = list(arguments)
    for index in indices:
        shards = {device: x.copy() for device, x in arguments[index].aliased_shards.items()}
        copies[index] = ShardedArray(arguments[index].layout, shards, arguments[index].comm)
    return copies


def _resolve_result_layouts(results: Sequence[ShardedArray]) -> None:
    for result in results:
        result.layout = result.layout and _resolve_dynamic_layout(result.layout, result)


def _resolve_dynamic_layout(layout: Layout, array: ShardedArray) -> Layout:
    """Return `layout` with its data-dependent sizes computed from the shards of `array`."""
    if layout.is_static:
        return layout
    if not are_static(*(width for span in layout.spans for width in span.halo)):
        raise InputError("a result's halo sizes must be computable from the program's arguments")
    shapes = [shard.shape for shard in array.aliased_shards.values()]
    shapes = shapes if array.comm is None else get_coordinator(array.comm).allgather(shapes[0])
    grid, spans, shape = layout.grid, [], []
    for dim, span in enumerate(layout.spans):
        group = (
            grid.get_peer(grid.device(0), span.axes, p) for p in range(grid.group_size(span.axes))
        )
        sizes = [shapes[grid.get_linear_index(device)][dim] - sum(span.halo) for device in group]
        offsets = np.cumsum([0, *sizes]).tolist()
        spans.append(span if span.bounds is None else Span.from_offsets(span.axes, offsets))
        shape.append(offsets[-1])
    return Layout(grid, tuple(shape), tuple(spans))
