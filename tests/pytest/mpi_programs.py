"""Helpers that lower per-device programs to MPI and interpret them on one rank."""

from contextlib import contextmanager, nullcontext
from unittest.mock import patch

from xdsl.dialects import arith, func
from xdsl.dialects.builtin import DYNAMIC_INDEX, IntegerAttr, ModuleOp, TensorType, i64
from xdsl.interpreter import Interpreter
from xdsl.ir import Block, Region

from xdsl_shard.dialects import shard
from xdsl_shard.dialects.index_builder import IndexBuilder
from xdsl_shard.frontends.mlir import make_context, parse_module
from xdsl_shard.interpreters.mpi import MpiFunctions
from xdsl_shard.reference import register_reference
from xdsl_shard.transforms.shard_to_mpi import ConvertShardToMPIPass


def lower_to_mpi(program):
    module = parse_module(program) if isinstance(program, str) else program
    ConvertShardToMPIPass().apply(make_context(), module)
    module.verify()
    return module


def build_redistribute_module(exchange, fill=0):
    """Return a module whose `@main` applies `exchange` to a tensor of `i64`."""
    grid = shard.GridOp.from_grid(exchange.source.grid)
    shape = [DYNAMIC_INDEX if size is None else size for size in exchange.source.local_shape]
    body = Block(arg_types=[TensorType(i64, shape)])
    value = arith.ConstantOp(IntegerAttr(fill, i64))
    op = shard.RedistributeOp(body.args[0], grid, exchange, IndexBuilder(body.add_op), value.result)
    body.add_ops([value, op, func.ReturnOp(op)])
    return ModuleOp([grid, func.FuncOp("main", (body.arg_types, op.result_types), Region(body))])


def interpret_main(module, functions, *arguments):
    interpreter = Interpreter(module)
    register_reference(interpreter)
    interpreter.register_implementations(functions)
    return interpreter.call_op("main", arguments)


def use_mpi_only(comm):
    return nullcontext(MpiFunctions(comm, shared_memory=False))


def use_shared_memory(comm):
    return nullcontext(MpiFunctions(comm))


@contextmanager
def use_small_shared_memory_slots(comm):
    """Lower size limits so that small messages take several rounds or bypass shared memory."""
    functions = MpiFunctions(comm)
    with (
        patch.object(functions.comm_cache.shared_memory, "slot_bytes", 16),
        patch("xdsl_shard.runtime.mpi.shared_memory.MAX_ROUNDS", 3),
        patch("xdsl_shard.runtime.mpi.collectives.MAX_SINGLE_EXCHANGE_BYTES", 8),
    ):
        yield functions


@contextmanager
def use_small_message_limit(comm):
    with patch("xdsl_shard.runtime.mpi.communicators.MAX_MESSAGE_BYTES", 16):
        yield MpiFunctions(comm, shared_memory=False)


@contextmanager
def use_deadlock_monitor(comm):
    yield (functions := MpiFunctions(comm, monitor=True))
    functions.finish()


TRANSPORTS = [
    use_mpi_only,
    use_shared_memory,
    use_small_shared_memory_slots,
    use_small_message_limit,
    use_deadlock_monitor,
]
