"""The call graph of a module."""

import sys

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from xdsl_shard.dialects.locations import describe_op
from xdsl_shard.errors import InputError

MAX_CALL_DEPTH = 2000
"""The maximum depth of a non-recursive call chain. Each op enclosing a call adds one level."""

_FRAMES_PER_LEVEL = 20
"""An upper bound on the Python frames that a pass or an interpreter uses per call level."""

_LEVELS_IN_DEFAULT_STACK = 20
_DEFAULT_RECURSION_LIMIT = 1000


def is_public(function: func.FuncOp) -> bool:
    return function.sym_visibility is None or function.sym_visibility.data == "public"


class CallGraph:
    """The calls between the functions of a module. Calls to declarations are excluded."""

    def __init__(self, module: ModuleOp) -> None:
        self.functions = {
            op.sym_name.data: op
            for op in module.ops
            if isinstance(op, func.FuncOp) and op.body.blocks
        }
        self.calls = {
            function: [
                op for op in function.walk() if isinstance(op, func.CallOp) and self.get_callee(op)
            ]
            for function in self.functions.values()
        }
        self.call_sites: dict[func.FuncOp, list[func.CallOp]] = {}
        for calls in self.calls.values():
            for call in calls:
                self.call_sites.setdefault(self.functions[call.callee.string_value()], []).append(
                    call
                )

    def get_callee(self, op: Operation) -> func.FuncOp | None:
        return self.functions.get(op.callee.string_value()) if isinstance(op, func.CallOp) else None

    def get_roots(self) -> list[func.FuncOp]:
        """Return the functions that are public or have no call site."""
        return [f for f in self.functions.values() if is_public(f) or f not in self.call_sites]

    def find_reachable(self, root: func.FuncOp) -> list[func.FuncOp]:
        """Return `root` and its transitive callees in breadth-first order."""
        reachable, visited = [root], {root}
        for function in reachable:
            for callee in map(self.get_callee, self.calls[function]):
                if callee is not None and callee not in visited:
                    visited.add(callee)
                    reachable.append(callee)
        return reachable

    def order_callees_first(self) -> list[func.FuncOp]:
        """Return every function after those that it calls, except where calls form a cycle."""
        order: list[func.FuncOp] = []
        visited: set[func.FuncOp] = set()
        stack = [(function, False) for function in reversed(self.functions.values())]
        while stack:
            function, is_finished = stack.pop()
            if is_finished:
                order.append(function)
            elif function not in visited:
                visited.add(function)
                stack.append((function, True))
                callees = filter(None, map(self.get_callee, reversed(self.calls[function])))
                stack += ((callee, False) for callee in callees)
        return order


def _count_enclosing_ops(op: Operation, function: func.FuncOp) -> int:
    count, parent = 0, op.parent_op()
    while parent is not None and parent is not function:
        count, parent = count + 1, parent.parent_op()
    return count


def reserve_call_stack(module: ModuleOp) -> None:
    """
    Raise Python's recursion limit if the longest chain of calls in `module` needs it.

    Raise `InputError` if that chain is deeper than `MAX_CALL_DEPTH`.
    """
    if sum(isinstance(op, func.FuncOp) for op in module.ops) < 2:
        return
    graph = CallGraph(module)
    depths: dict[func.FuncOp | None, int] = {}
    for function in graph.order_callees_first():
        depth = 0
        for call in graph.calls[function]:
            callee_depth = depths.get(graph.get_callee(call), 0)
            depth = max(depth, 1 + _count_enclosing_ops(call, function) + callee_depth)
            if depth > MAX_CALL_DEPTH:
                cause = f"calls nest too deeply; the limit is {MAX_CALL_DEPTH} levels"
                raise InputError(f"{describe_op(call)}: {cause}")
        depths[function] = depth
    if (depth := max(depths.values(), default=0)) > _LEVELS_IN_DEFAULT_STACK:
        frame_count = _DEFAULT_RECURSION_LIMIT + depth * _FRAMES_PER_LEVEL
        sys.setrecursionlimit(max(sys.getrecursionlimit(), frame_count))
