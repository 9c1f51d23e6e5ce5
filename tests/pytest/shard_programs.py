"""Run per-device programs on the simulator, with reference implementations of other dialects."""

from xdsl.interpreter import Interpreter

from xdsl_shard.interpreters.shard import ShardFunctions
from xdsl_shard.reference import register_reference
from xdsl_shard.runtime.simulator import Simulator


def simulate_main(module, grid, arguments):
    """Run `@main` on `arguments[device]`. Return the results and bytes received, by device."""
    simulator = Simulator(grid)

    def run_device(device):
        interpreter = Interpreter(module)
        register_reference(interpreter)
        interpreter.register_implementations(ShardFunctions(simulator, device), override=True)
        return interpreter.call_op("main", tuple(arguments[device]))

    return simulator.run(run_device), simulator.bytes_received
