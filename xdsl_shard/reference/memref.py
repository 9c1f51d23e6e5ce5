"""The `memref` ops with no tensor equivalent, and the `bufferization` ops."""

from dataclasses import dataclass, field

import numpy as np
from xdsl.dialects import bufferization, memref
from xdsl.dialects.builtin import UnitAttr
from xdsl.interpreter import Interpreter, InterpreterFunctions, PythonValues, impl, register_impls
from xdsl.traits import SymbolTable

from xdsl_shard.dialects.constants import to_constant_array
from xdsl_shard.dialects.element_types import get_numpy_dtype
from xdsl_shard.dialects.locations import describe_op
from xdsl_shard.errors import InputError
from xdsl_shard.reference.indexing import check_indices, copy_array, require_writable


def _create_initial_value(op: memref.GlobalOp) -> np.ndarray:
    if isinstance(op.initial_value, UnitAttr):
        return np.zeros(op.type.get_shape(), get_numpy_dtype(op.type))
    values = to_constant_array(op.initial_value).reshape(op.type.get_shape())
    return values.copy() if op.constant is None else values


@register_impls
@dataclass
class MemRefFunctions(InterpreterFunctions):
    globals: dict[memref.GlobalOp, np.ndarray] = field(default_factory=dict)

    @impl(memref.DeallocOp)
    def run_dealloc(self, interpreter: Interpreter, op: memref.DeallocOp, args: PythonValues):
        return ()

    @impl(memref.StoreOp)
    def run_store(self, interpreter: Interpreter, op: memref.StoreOp, args: PythonValues):
        check_indices(op, args[2:], args[1].shape)
        require_writable(op, args[1])[args[2:]] = args[0]
        return ()

    @impl(memref.CopyOp)
    def run_copy(self, interpreter: Interpreter, op: memref.CopyOp, args: PythonValues):
        copy_array(op, args[1], args[0])
        return ()

    @impl(memref.GlobalOp)
    def run_global(self, interpreter: Interpreter, op: memref.GlobalOp, args: PythonValues):
        return ()

    @impl(memref.GetGlobalOp)
    def run_get_global(self, interpreter: Interpreter, op: memref.GetGlobalOp, args: PythonValues):
        definition = SymbolTable.lookup_symbol(op, op.name_)
        if not isinstance(definition, memref.GlobalOp):
            raise InputError(f"{describe_op(op)}: there is no memref.global {op.name_}")
        if definition not in self.globals:
            self.globals[definition] = _create_initial_value(definition)
        return (self.globals[definition],)

    @impl(bufferization.ToBufferOp)
    def run_to_buffer(
        self, interpreter: Interpreter, op: bufferization.ToBufferOp, args: PythonValues
    ):
        return (args[0].copy() if op.read_only is None else np.asarray(args[0], order="C"),)

    @impl(bufferization.ToTensorOp)
    def run_to_tensor(
        self, interpreter: Interpreter, op: bufferization.ToTensorOp, args: PythonValues
    ):
        """Return a copy, so that a later store cannot change the tensor."""
        return (args[0].copy(),)

    @impl(bufferization.CloneOp)
    def run_clone(self, interpreter: Interpreter, op: bufferization.CloneOp, args: PythonValues):
        return (args[0].copy(),)

    @impl(bufferization.MaterializeInDestinationOp)
    def run_materialize_in_destination(
        self,
        interpreter: Interpreter,
        op: bufferization.MaterializeInDestinationOp,
        args: PythonValues,
    ):
        if op.results:
            return args[:1]
        copy_array(op, args[1], args[0])
        return ()
