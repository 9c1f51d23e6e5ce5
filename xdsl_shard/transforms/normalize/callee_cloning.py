"""Cloning the callee of each call, so that it is partitioned for the layouts of that call."""

from collections import deque
from itertools import count

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp, StringAttr, SymbolRefAttr
from xdsl.rewriter import InsertPoint, Rewriter

from xdsl_shard.analysis.call_graph import CallGraph, is_public
from xdsl_shard.dialects.shard import ShardOp

_MAX_CLONES = 64
"""Further calls of a function share its last clone, which bounds the growth of deep call trees."""

_CLONE_SEPARATOR = "__"


def clone_callees(module: ModuleOp) -> None:
    graph = CallGraph(module)
    used_names = {str(op.properties.get("sym_name")).strip('"') for op in module.ops}
    originals = {function: function.clone() for function in graph.call_sites}
    is_shared = {f: is_public(f) or len(sites) > 1 for f, sites in graph.call_sites.items()}
    if not any(is_shared.values()):
        return
    cloned: dict[func.FuncOp, None] = {}
    for root in graph.get_roots():
        if not any(isinstance(op, ShardOp) for f in graph.find_reachable(root) for op in f.walk()):
            continue
        clones_by_callee: dict[func.FuncOp, list[func.FuncOp]] = {}
        # A recursive call targets the clone that is already on the call stack.
        pending = deque([(root, {root: root})])
        while pending:
            caller, active_clones = pending.popleft()
            for call in [op for op in caller.walk() if isinstance(op, func.CallOp)]:
                if (callee := graph.get_callee(call)) is None:
                    continue
                clones = clones_by_callee.setdefault(callee, [])
                if callee not in active_clones and len(clones) < _MAX_CLONES:
                    clones.append(_clone_function(originals[callee], callee, used_names))
                    pending.append((clones[-1], active_clones | {callee: clones[-1]}))
                    cloned[callee] = None
                call.callee = SymbolRefAttr((active_clones.get(callee) or clones[-1]).sym_name)
    graph = CallGraph(module)
    unchanged = [
        f
        for f in graph.functions.values()
        if is_public(f) or (f not in graph.call_sites and f not in cloned)
    ]
    used = {function for root in unchanged for function in graph.find_reachable(root)}
    for function in cloned:
        if function not in used:
            Rewriter.erase_op(function)


def _clone_function(
    original: func.FuncOp, insert_before: func.FuncOp, used_names: set[str]
) -> func.FuncOp:
    base_name = _get_base_name(original)
    name = next(
        name for n in count() if (name := f"{base_name}{_CLONE_SEPARATOR}{n}") not in used_names
    )
    used_names.add(name)
    clone = original.clone()
    clone.sym_name, clone.sym_visibility = StringAttr(name), StringAttr("private")
    Rewriter.insert_op(clone, InsertPoint.before(insert_before))
    return clone


def _get_base_name(function: func.FuncOp) -> str:
    base_name, separator, suffix = function.sym_name.data.rpartition(_CLONE_SEPARATOR)
    return base_name if separator and suffix.isdigit() else function.sym_name.data


def merge_equivalent_clones(module: ModuleOp) -> None:
    """Merge the clones of a function that are structurally equivalent after partitioning."""
    graph = CallGraph(module)
    unique_clones: dict[tuple[str, object], list[func.FuncOp]] = {}
    callees_first = [f for root in graph.get_roots() for f in reversed(graph.find_reachable(root))]
    for function in dict.fromkeys(callees_first):
        if is_public(function) or _get_base_name(function) == function.sym_name.data:
            continue
        candidates = unique_clones.setdefault(
            (_get_base_name(function), function.function_type), []
        )
        equivalent = next(
            (f for f in candidates if f.body.is_structurally_equivalent(function.body)), None
        )
        if equivalent is None:
            candidates.append(function)
            continue
        for call in graph.call_sites.get(function, ()):
            call.callee = SymbolRefAttr(equivalent.sym_name)
        Rewriter.erase_op(function)
