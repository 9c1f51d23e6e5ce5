"""Static analysis of whether all devices execute matching communication ops."""

from collections.abc import Iterator

from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.dialects.func import CallOp, FuncOp
from xdsl.ir import Operation

from xdsl_shard.analysis.call_graph import CallGraph
from xdsl_shard.dialects import mpi, shard
from xdsl_shard.dialects.element_types import get_static_shape
from xdsl_shard.dialects.shard.traits import get_lockstep_function


def is_lockstep(entry: FuncOp) -> bool:
    """
    Return True if the collectives of `entry` provably match on all devices.

    Otherwise, matching of collectives and messages can only be checked at run time.
    """
    return has_uniform_control_flow(entry) and all(
        map(_has_static_signature, iter_communication_ops(entry))
    )


def has_uniform_control_flow(entry: FuncOp) -> bool:
    """Return True if `entry` executes the same communication ops for any arguments."""
    module = entry.parent_op()
    assert isinstance(module, ModuleOp)
    is_recursive = entry in CallGraph(module).call_sites
    return all(
        not is_recursive and get_lockstep_function(op) is entry
        for op in iter_communication_ops(entry)
    )


def has_external_messages(entry: FuncOp) -> bool:
    """Return True if the program has messages that the caller's own MPI code could match."""
    names = ("mpi.send", "mpi.recv", "mpi.isend", "mpi.irecv")
    return any(op.name in names for op in iter_communication_ops(entry))


def find_lockstep_functions(module: ModuleOp) -> set[Operation]:
    """Return the functions of `module` that have no potentially divergent call site."""
    functions = {op.sym_name.data: op for op in module.walk() if isinstance(op, FuncOp)}
    callees: dict[Operation | None, list[Operation]] = {}
    for op in module.walk():
        if isinstance(op, CallOp) and (callee := functions.get(op.callee.string_value())):
            callees.setdefault(get_lockstep_function(op), []).append(callee)
    lockstep = set[Operation](functions.values())
    pending = callees.pop(None, [])
    while pending:
        lockstep.discard(function := pending.pop())
        pending += callees.pop(function, [])
    return lockstep


def label_collectives(module: ModuleOp) -> None:
    """
    Record each collective's name, reduction and dimensions in its `LOWERED_FROM_ATTR` attribute.

    The monitor compares details that lowering discards, such as sum versus average.
    """
    for op in module.walk():
        if isinstance(op, shard.CollectiveCommunicationOp):
            reduction = [str(op.kind)] if isinstance(op, shard.ReductionOp) else []
            dims = [f"axis {dim}" for dim in (op.split_dim, op.concat_dim) if dim is not None]
            op.attributes[mpi.LOWERED_FROM_ATTR] = StringAttr(
                " ".join([op.name, *reduction, *dims])
            )


def iter_communication_ops(entry: FuncOp) -> Iterator[Operation]:
    for op in entry.get_toplevel_object().walk():
        is_local = isinstance(op, shard.AllSliceOp) or not isinstance(op, shard.Transfer)
        if op.dialect_name() == "mpi" or not is_local:
            yield op


def _has_static_signature(op: Operation) -> bool:
    """Return True if `op` is a collective with a static shape and no root or size operands."""
    return (
        isinstance(op, shard.Transfer)
        and not isinstance(op, shard.SendOp | shard.RecvOp)
        and len(op.operands) == 1
        and None not in get_static_shape(op.operands[0].type)
    )
