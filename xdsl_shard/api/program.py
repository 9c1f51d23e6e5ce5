"""A compiled program: its executables, argument handling, cost and report."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from threading import Lock
from typing import TYPE_CHECKING

import numpy as np
from xdsl.dialects.builtin import IndexType, IntegerType, ModuleOp

from xdsl_shard.api.executable import Executable
from xdsl_shard.api.grids import resolve_grid
from xdsl_shard.api.options import CompileOptions
from xdsl_shard.api.parameters import Parameter
from xdsl_shard.api.pipeline import Pipeline
from xdsl_shard.api.sharded_array import (
    IDENTIFIERS_PER_OPERATION,
    ShardedArray,
    get_array_shape,
    get_local_devices,
)
from xdsl_shard.codegen import set_thread_count
from xdsl_shard.dialects.element_types import get_numpy_dtype, get_static_shape
from xdsl_shard.dialects.functions import entry_function, verify_signature
from xdsl_shard.dialects.locations import describe_op
from xdsl_shard.dialects.shard import adopt_stock_ops
from xdsl_shard.errors import InputError
from xdsl_shard.frontends.mlir import verify_module
from xdsl_shard.layout import Layout
from xdsl_shard.layout.boxes import get_box_shape
from xdsl_shard.layout.plan import Plan
from xdsl_shard.runtime.job import agree, get_coordinator, share_cores
from xdsl_shard.support.cpu import limit_blas_threads
from xdsl_shard.support.garbage_collection import pause_gc
from xdsl_shard.transforms.annotate import get_argument_names
from xdsl_shard.transforms.entry_specialization import (
    find_layout_argument_indices,
    specialize_layouts,
)
from xdsl_shard.transforms.specialize import specialize_shapes
lazy from xdsl_shard.cost.estimate import estimate_cost
lazy from xdsl_shard.cost.rates import Rates
lazy from xdsl_shard.report import ExplainReport, ValueInfo

if TYPE_CHECKING:
    from mpi4py import MPI

    from xdsl_shard.cost.estimate import Cost

_MAX_CACHED_EXECUTABLES = 32
"""The capacity of a program's LRU cache of executables, which is keyed by argument shapes."""


class Program:
    """
    A partitioned program, as returned by `compile`. Call it like a function.

    If its arguments have dynamic sizes, it is compiled once for each set of argument shapes.
    """

    def __init__(
        self,
        module: ModuleOp,
        plan: Plan | None,
        comm: MPI.Comm | None,
        options: CompileOptions,
    ) -> None:
        """Compile `module`, which is modified in place. Use `compile` instead of calling this."""
        adopt_stock_ops(module)
        self.source = module
        """
        The unpartitioned module, without the functions that the entry function does not reach.
        """
        self.function = entry_function(module, options.entry)
        """The entry function in `source`."""
        verify_signature(self.function, per_device=options.spmd)
        self.plan, self.comm = plan, comm
        self.options = replace(options, entry=self.function.sym_name.data)
        """The compilation options."""
        self.argument_names = get_argument_names(self.function, plan)
        """The name of each argument."""
        self.grid = resolve_grid(
            module,
            self.function,
            plan,
            options.grid_shape,
            None if comm is None else comm.size,
            options.spmd,
        )
        """The device grid."""
        self.devices = get_local_devices(self.grid.size, comm)
        """The linear indices of the devices that this process runs."""
        self.parameters = [
            self._create_parameter(index) for index in range(len(self.function.args))
        ]
        """The name, type, `shape` and `dtype` of each parameter of the entry function."""
        self._layout_argument_indices = (
            [] if options.spmd else find_layout_argument_indices(self.function)
        )
        self._is_static = options.spmd or not (
            self._layout_argument_indices or any(None in p.shape for p in self.parameters)
        )
        self._executables: dict[Hashable, Executable] = {}
        self._executables_lock = Lock()
        self._coordinator = None if comm is None else get_coordinator(comm)
        if comm is not None:
            # The label contains no path, because paths may differ between hosts.
            program_index = get_coordinator(comm).allocate_program_id()
            label = f"@{self.function.sym_name.data} (program {program_index})"
            self._call_name = f"a call of {label}"
            self._distribute_name = f"distribute() of {label}"
            set_thread_count(share_cores(comm))
        limit_blas_threads()
        self._latest_executable = self._compile_executable(())
        self._has_fast_path = self._is_static and self._latest_executable.is_coordinated

    def _create_parameter(self, index: int) -> Parameter:
        name, value_type = self.argument_names[index], self.function.args[index].type
        try:
            return Parameter(
                name, value_type, get_numpy_dtype(value_type), self.grid, self.comm, self.options
            )
        except InputError as error:
            raise InputError(f"{describe_op(self.function)}: '{name}': {error}") from None

    def create_pipeline(self, *arguments: object) -> Pipeline:
        """Return a new pipeline for a copy of `source` that is specialized to `arguments`."""
        with pause_gc():
            module = self.source.clone()
            function = entry_function(module, self.function.sym_name.data)
            shapes = (
                [get_array_shape(argument) for argument in arguments] if not self._is_static else []
            )
            is_dynamic = any(
                None in get_static_shape(r.type) for op in function.walk() for r in op.results
            )
            if (shapes or is_dynamic) and not self.options.spmd:
                specialize_shapes(module, function, shapes or [None] * len(function.args))
            if shapes and not self.options.spmd:
                specialize_layouts(
                    function, {i: np.asarray(arguments[i]) for i in self._layout_argument_indices}
                )
                verify_module(module)
        plan = self.plan and replace(self.plan, names=self.argument_names)
        return Pipeline(module, plan, self.options)

    def _compile_executable(self, arguments: Sequence[object]) -> Executable:
        return Executable(self.create_pipeline(*arguments), self.grid, self.comm)

    def get_executable(self, *arguments: object) -> Executable:
        """
        Return the executable for `arguments`, and compile it if it is not cached.

        With no arguments, return the most recently used one.
        """
        if self._is_static or not arguments:
            return self._latest_executable
        self._check_argument_count(arguments)
        for parameter, argument in zip(self.parameters, arguments):
            parameter.require_shape(get_array_shape(argument))
        key = (
            *map(get_array_shape, arguments),
            *(np.asarray(arguments[i]).tolist() for i in self._layout_argument_indices),
        )
        if self.comm is not None:
            agree(self.comm, "argument shapes", key)
        with self._executables_lock:
            self._latest_executable = self._executables.pop(
                repr(key), None
            ) or self._compile_executable(arguments)
            self._executables[repr(key)] = self._latest_executable
            if len(self._executables) > _MAX_CACHED_EXECUTABLES:
                del self._executables[next(iter(self._executables))]
            return self._latest_executable

    @property
    def argument_layouts(self) -> Sequence[Layout | None]:
        """The layout of each argument. The entries are None for a per-device program."""
        return self._latest_executable.argument_layouts

    @property
    def result_layouts(self) -> Sequence[Layout | None]:
        """The layout of each result. The entries are None for a per-device program."""
        return self._latest_executable.result_layouts

    @property
    def bytes_received(self) -> list[int]:
        """The bytes that each device received in the latest call. Raises `InputError` on MPI."""
        if self.comm is not None:
            raise InputError("bytes_received is not available on MPI; use cost().bytes_received")
        return self._latest_executable.simulator.bytes_received

    def distribute(self, *arrays: object) -> tuple[ShardedArray, ...]:
        """
        Return `arrays`, one for each argument, as `ShardedArray`s with `argument_layouts`.

        On MPI the call is collective, and every rank passes the same `arrays`.
        """
        if self._coordinator is None:
            return self._distribute_copies(arrays)
        return self._run_on_ranks(self._distribute_name, self._distribute_copies, arrays)

    def __call__(self, *arguments: object) -> tuple[ShardedArray, ...]:
        """
        Run the program, and return a `ShardedArray` for each result.

        An argument is a global array, an array from `ArrayFiles`, or a `ShardedArray`, which is
        resharded if necessary. Arguments are not modified. On MPI the call is collective.
        """
        if (coordinator := self._coordinator) is None:
            return self._execute(arguments)
        executable, comm = self._latest_executable, self.comm
        if self._has_fast_path and len(arguments) == len(executable.argument_layouts):
            # The fast path, for arguments that need neither distribution nor comparison.
            keys, shards, rank = [len(arguments)], [], coordinator.rank
            for array, layout in zip(arguments, executable.argument_layouts):
                if (
                    type(array) is not ShardedArray
                    or array.layout is not layout
                    or array.comm is not comm
                    or array.may_be_modified
                    or not array.identifier
                ):
                    break
                keys.append(array.identifier)
                shards.append(array.aliased_shards[rank])
            else:
                return coordinator.run(
                    self._call_name,
                    lambda: self._execute_shards(arguments, shards),
                    tuple(keys),
                    lambda index: self._describe_key(arguments, index),
                )
        return self._run_on_ranks(self._call_name, self._execute, arguments)

    def _distribute_copies(self, arrays: Sequence[object]) -> tuple[ShardedArray, ...]:
        return self._distribute_arguments(self.get_executable(*arrays), arrays, copy=True)

    def _execute(self, arguments: Sequence[object]) -> tuple[ShardedArray, ...]:
        executable = self._latest_executable if self._is_static else self.get_executable(*arguments)
        return executable.run(self._distribute_arguments(executable, arguments, copy=False))

    def _run_on_ranks(
        self,
        name: str,
        function: Callable[[Sequence[object]], tuple[ShardedArray, ...]],
        arguments: Sequence[object],
    ) -> tuple[ShardedArray, ...]:
        """Return `function(arguments)` if all ranks pass the same arguments and none fails."""
        coordinator, comm = self._coordinator, self.comm
        assert coordinator is not None
        if not self._latest_executable.is_coordinated:
            return coordinator.run_uncoordinated(name, partial(function, arguments))
        keys: list[int] | None = [len(arguments)]
        key_error, has_modified_argument = None, False
        try:
            for parameter, array in zip(self.parameters, arguments):
                if type(array) is ShardedArray:
                    has_modified_argument |= array.may_be_modified
                    if array.comm is comm and array.identifier:
                        keys.append(array.identifier)
                        continue
                keys.append(
                    parameter.compute_key(array, self.options.spmd) if coordinator.size > 1 else 0
                )
        except BaseException as error:
            keys, key_error = None, error

        def run_function() -> tuple[ShardedArray, ...]:
            if key_error is not None:
                raise key_error
            if coordinator.was_check_requested:
                self._compare_modified_arguments(arguments)
            results = function(arguments)
            identifier = coordinator.operation_count * IDENTIFIERS_PER_OPERATION
            for result in results:
                result.identifier = result.identifier or identifier
                identifier += 1
            return results

        describe_key = partial(self._describe_key, arguments)
        return coordinator.run(
            name,
            run_function,
            None if keys is None else tuple(keys),
            describe_key,
            has_modified_argument,
        )

    def _execute_shards(
        self, arguments: Sequence[object], shards: list[np.ndarray]
    ) -> tuple[ShardedArray, ...]:
        assert self._coordinator is not None
        if self._coordinator.was_check_requested:
            self._compare_modified_arguments(arguments)
        identifier = self._coordinator.operation_count * IDENTIFIERS_PER_OPERATION
        return self._latest_executable.run_on_rank(shards, identifier)

    def _describe_key(self, arguments: Sequence[object], index: int) -> tuple[str, str]:
        """Return the subject and this rank's value of key `index`, for a mismatch error."""
        if index == 0:
            return "numbers of arguments", str(len(arguments))
        parameter = self.parameters[index - 1]
        return f"values of {parameter}", parameter.describe_argument(arguments[index - 1])

    def _compare_modified_arguments(self, arguments: Sequence[object]) -> None:
        """Compare the replicas of each argument whose `shards` any rank has accessed."""
        assert self._coordinator is not None
        arrays = {
            index: array
            for index, array in enumerate(arguments[: len(self.parameters)])
            if isinstance(array, ShardedArray) and array.comm == self.comm
        }
        modified = [index for index, array in arrays.items() if array.may_be_modified]
        for index in sorted(set().union(*self._coordinator.allgather(modified))):
            arrays[index].require_equal_replicas(str(self.parameters[index]))

    def _distribute_arguments(
        self, executable: Executable, arrays: Sequence[object], copy: bool
    ) -> tuple[ShardedArray, ...]:
        if len(arrays) != len(executable.argument_layouts):
            self._check_argument_count(arrays)
        return tuple(
            [
                array
                if type(array) is ShardedArray
                and array.layout is layout
                and array.comm is self.comm
                else parameter.distribute_array(array, layout, copy)
                for parameter, array, layout in zip(
                    self.parameters, arrays, executable.argument_layouts
                )
            ]
        )

    def _check_argument_count(self, arguments: Sequence[object]) -> None:
        if len(arguments) != len(self.parameters):
            counts = f"{len(self.parameters)} argument(s), but got {len(arguments)}"
            raise InputError(
                f"{describe_op(self.function)}: @{self.function.sym_name.data} takes {counts}"
            )

    def cost(self, *arguments: object, rates: Rates | None = None) -> Cost:
        """
        Return the estimated cost of one call on a machine with `rates`, without running it.

        `arguments` are required only if shapes or trip counts depend on them.
        """
        executable, grid = self.get_executable(*arguments), self.grid
        argument_info: list[Sequence[Sequence[int]] | int | None] = [
            [get_box_shape(x.box(grid.device(d))) for d in range(grid.size)]
            if x and x.is_static and None in x.local_shape
            else None
            for x in executable.argument_layouts
        ]
        for index, (parameter, argument) in enumerate(zip(self.parameters, arguments)):
            if self.options.spmd:
                shards = parameter.distribute_array(argument, None, False).all_shards()
                argument_info[index] = (
                    [x.shape for x in shards.values()] if parameter.shape else None
                )
            elif isinstance(parameter.type, IntegerType | IndexType):
                argument_info[index] = int(np.asarray(argument))
        return estimate_cost(
            executable.module,
            self.function.sym_name.data,
            rates,
            argument_info,
            None if grid.size == 1 else grid,
        )

    def explain(self, *arguments: object, rates: Rates | None = None) -> ExplainReport:
        """
        Return a report of the layouts, collectives and costs, without running the program.

        `arguments` and `rates` are as for `cost`.
        """
        executable, function_type = self.get_executable(*arguments), self.function.function_type
        result_names = [f"result{index}" for index in range(len(function_type.outputs))]
        return ExplainReport(
            self.function.sym_name.data,
            self.grid,
            list(
                map(
                    ValueInfo.from_type,
                    self.argument_names,
                    function_type.inputs,
                    executable.argument_layouts,
                )
            ),
            list(
                map(
                    ValueInfo.from_type,
                    result_names,
                    function_type.outputs,
                    executable.result_layouts,
                )
            ),
            self.cost(*arguments, rates=rates),
            executable.fallbacks,
            rates or Rates(),
        )

    def __rich__(self) -> ExplainReport:
        return self.explain()

    def _repr_html_(self) -> str:
        return self.explain()._repr_html_()

    def __repr__(self) -> str:
        grid = ", ".join(f"{self.grid.get_axis_name(a)}={n}" for a, n in enumerate(self.grid.shape))
        backend = "simulated" if self.comm is None else "on MPI"
        return f"Program(@{self.function.sym_name.data}, grid {grid}, {backend})"
