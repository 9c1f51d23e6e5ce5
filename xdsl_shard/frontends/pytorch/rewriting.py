"""Replacing nodes of a traced graph by the ATen ops that a Python function calls."""

# pyright: reportMissingImports=false

import operator
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

import torch
from torch._guards import detect_fake_mode
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate, map_arg
from torch.utils._python_dispatch import TorchDispatchMode
from torch_mlir.extras.fx_decomp_util import get_decomposition_table

from xdsl_shard.frontends.pytorch.decompositions import UnsupportedOpError, find_rules
from xdsl_shard.frontends.pytorch.diagnostics import create_op_error

aten = torch.ops.aten

type AtenRewriteRule = Callable[..., Any]
"""Takes an op and its arguments. Returns its results, or `NotImplemented` to leave it unchanged."""

_SYMBOLIC_TYPES = (torch.SymInt, torch.SymFloat, torch.SymBool)


def add_constant(graph: Graph, tensor: torch.Tensor, fake: torch.Tensor) -> Node:
    """Add a node for the constant `tensor`, whose traced value is `fake`."""
    node = graph.call_function(aten.clone.default)
    node.args, node.meta["val"] = (tensor,), fake
    return node


def apply_rules(graph: Graph) -> None:
    """Rewrite the ops that torch-mlir lowers incorrectly or not at all."""
    for node in list(graph.nodes):
        if node.op == "call_function" and find_rules(node.target):
            rewrite_node(node, _call_rules)
    remove_dead_nodes(graph)


def remove_dead_nodes(graph: Graph) -> None:
    for node in reversed(graph.nodes):
        is_assertion = node.target in (aten._assert_async.msg, aten._assert_async.default)
        if node.op == "call_function" and not (node.users or is_assertion):
            graph.erase_node(node)


def rewrite_node(node: Node, rule: AtenRewriteRule) -> bool:
    """Replace `node` by the ops that `rule` calls. Return False if it returns `NotImplemented`."""
    values: Mapping[Node, Any] = {x: x.meta.get("val") for x in node.all_input_nodes}
    fake_mode = detect_fake_mode([node.meta.get("val"), *values.values()]) or FakeTensorMode()
    recorder = _NodeRecorder(node)
    with node.graph.inserting_before(node), fake_mode:
        args, kwargs = map_arg(
            (node.args, node.kwargs), lambda x: recorder.bind_value(values[x], x)
        )
        try:
            with recorder:
                result = rule(node.target, *args, **kwargs)
        except UnsupportedOpError as error:
            raise create_op_error(node, str(error)) from None
        if result is NotImplemented:
            return False
        if isinstance(result, tuple | list):
            for user in list(node.users):
                index: Any = user.args[1]
                user.replace_all_uses_with(recorder.get_node(result[index]))
                node.graph.erase_node(user)
        else:
            node.replace_all_uses_with(recorder.get_node(result))
    node.graph.erase_node(node)
    return True


_active_rules: ContextVar[frozenset[tuple[AtenRewriteRule, Any]]] = ContextVar(
    "rules", default=frozenset()
)


def _call_rules(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Call the first rule that applies. A rule that calls its own op reaches the next rule."""
    for rule in find_rules(op):
        if (rule, op) not in (active := _active_rules.get()):
            with _active_rules.set(active | {(rule, op)}):
                if (result := rule(op, *args, **kwargs)) is not NotImplemented:
                    return result
    return NotImplemented


class _NodeRecorder(TorchDispatchMode):
    """Adds a node for each op that is called, after applying the rules and decompositions to it."""

    def __init__(self, source: Node) -> None:
        super().__init__()
        self.source = source
        self.nodes: dict[int, tuple[object, Node]] = {}
        """By `id` of the fake value, which is kept alive."""

    def bind_value(self, value: Any, node: Node) -> Any:
        """Return a fake value that represents `node`. Several nodes can share one `value`."""
        if isinstance(value, torch.Tensor) and id(value) in self.nodes:
            value = value if self.nodes[id(value)][1] is node else value.detach()
        self.nodes[self._get_key(value)] = value, node
        return value

    def get_node(self, value: Any) -> Any:
        if not isinstance(value, (FakeTensor, *_SYMBOLIC_TYPES)):
            return value
        if (entry := self.nodes.get(self._get_key(value))) is not None:
            return entry[1]
        raise UnsupportedOpError("is not supported on a tensor whose shape depends on data")

    @staticmethod
    def _get_key(value: Any) -> int:
        return id(value.node if isinstance(value, _SYMBOLIC_TYPES) else value)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "prim":  # Queries, such as a tensor's device.
            return func(*args, **kwargs)
        with self:
            result = _call_rules(func, *args, **kwargs)
            if result is NotImplemented and func in get_decomposition_table():
                result = get_decomposition_table()[func](*args, **kwargs)
            if result is NotImplemented and func._can_decompose():
                result = func.decompose(*args, **kwargs)
        if result is not NotImplemented:
            return result
        if func._schema.is_mutable:
            return self._record_in_place(func, args, kwargs)
        result = func(*args, **kwargs)
        if func is aten.lift_fresh.default:
            func = aten.clone.default
        operands: Any = map_aggregate((args, kwargs), self.get_node)
        node = self._add_node(func, operands[0], operands[1], result)
        if isinstance(result, tuple | list):
            return type(result)(
                [
                    self.bind_value(x, self._add_node(operator.getitem, (node, index), {}, x))
                    for index, x in enumerate(result)
                ]
            )
        return self.bind_value(result, node)

    def _record_in_place(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Record the functional variant of `func`, if it updates a temporary that has no views."""
        target, name = args[0], func.overloadpacket.__name__
        if func is aten.detach_.default:
            return target
        functional = getattr(getattr(aten, name.removesuffix("_"), None), func._overloadname, func)
        has_views = any(
            isinstance(x, torch.Tensor) and x is not target and torch._C._is_alias_of(x, target)
            for x, _ in self.nodes.values()
        )
        if functional is func or has_views or self.get_node(target) in self.source.all_input_nodes:
            raise UnsupportedOpError(f"its decomposition calls {func}, which is not supported")
        with self:
            result = functional(*args, **kwargs).to(target.dtype)
        self.nodes[id(target)] = target, self.get_node(result)
        return target

    def _add_node(self, target: Any, args: Any, kwargs: Any, value: object) -> Node:
        node = self.source.graph.call_function(target)
        node.args, node.kwargs = tuple(args), dict(kwargs)
        node.meta.update(
            val=value,
            stack_trace=self.source.stack_trace,
            source_op=self.source.meta.get("source_op", self.source.target),
        )
        return node
