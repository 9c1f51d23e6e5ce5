"""Running the IR of each stage, on the reference, the simulator or MPI."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.interpreter import Interpreter, InterpreterFunctions

from xdsl_shard.api.program import Program
from xdsl_shard.api.sharded_array import read_shards
from xdsl_shard.checking.probes import ProbeFunctions, ProbeTrace
from xdsl_shard.dialects.functions import entry_function
from xdsl_shard.errors import InputError, RunError
from xdsl_shard.interpreters.shard import ShardFunctions
from xdsl_shard.jit.values import from_array
from xdsl_shard.layout import Layout
from xdsl_shard.reference import register_reference
from xdsl_shard.runtime.simulator import Simulator
lazy from xdsl_shard.interpreters.mpi import MpiFunctions
lazy from xdsl_shard.transforms.shard_to_mpi import ConvertShardToMPIPass


class DeviceRun(NamedTuple):
    """The results of one device, and the values that its probes recorded."""

    results: list[np.ndarray]
    trace: ProbeTrace


@dataclass
class StageRunner:
    """Runs the IR of any compilation stage of `program` on the same arguments."""

    program: Program
    arrays: Sequence[np.ndarray]
    """The global arguments."""
    layouts: Sequence[Layout | None]

    def run_unsharded(self, module: ModuleOp, interpreter: Interpreter | None = None) -> DeviceRun:
        """Run the global program `module` on the reference."""
        return self._run_interpreter(interpreter or Interpreter(module), self.arrays)

    def run_simulated(
        self,
        module: ModuleOp,
        use_kernels: bool = False,
        create_interpreter: Callable[[int], Interpreter] | None = None,
    ) -> list[DeviceRun]:
        """
        Run `module` on simulated devices, with native kernels if `use_kernels` is True.

        `create_interpreter` maps a device index to an interpreter that replaces the default one.
        """
        simulator = Simulator(self.program.grid)

        def run_device(device: int) -> DeviceRun:
            functions = ShardFunctions(simulator, device)
            if use_kernels:
                return self._run_executor(module, device, functions)
            interpreter = create_interpreter(device) if create_interpreter else Interpreter(module)
            return self._run_interpreter(interpreter, self._get_argument_shards(device), functions)

        return simulator.run(run_device)

    def run_on_ranks(self, module: ModuleOp) -> list[DeviceRun]:
        """Run `module` on MPI. Return the runs of all ranks on rank 0, else `[]`. Collective."""
        comm = self.program.comm
        assert comm is not None
        ConvertShardToMPIPass().apply(Context(), module := module.clone())
        functions = MpiFunctions(comm, shared_memory=self.program.options.use_shared_memory)
        return comm.gather(self._run_executor(module, comm.rank, functions)) or []

    def _get_argument_shards(self, device: int) -> list[np.ndarray]:
        return [
            read_shards(array, layout, [device], array.dtype, "", False)[device]
            if layout
            else array
            for array, layout in zip(self.arrays, self.layouts)
        ]

    def _run_executor(
        self, module: ModuleOp, device: int, functions: InterpreterFunctions
    ) -> DeviceRun:
        trace = ProbeTrace()
        executor = self.program.options.create_executor(module, [functions, ProbeFunctions(trace)])
        return DeviceRun(list(map(np.array, executor(*self._get_argument_shards(device)))), trace)

    def _run_interpreter(
        self,
        interpreter: Interpreter,
        arrays: Sequence[np.ndarray],
        *extra_functions: InterpreterFunctions,
    ) -> DeviceRun:
        trace = ProbeTrace()
        register_reference(interpreter)
        for functions in (*extra_functions, ProbeFunctions(trace)):
            interpreter.register_implementations(functions, override=True)
        entry = entry_function(interpreter.module, self.program.function.sym_name.data)
        values = tuple(from_array(x.copy(), value.type) for x, value in zip(arrays, entry.args))
        try:
            return DeviceRun(list(map(np.asarray, interpreter.call_op(entry, values))), trace)
        except (InputError, RunError) as error:
            error.__notes__ = []  # Remove xDSL's note, which prints the entire module.
            raise
