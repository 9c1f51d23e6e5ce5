"""Running torch-mlir in a child process, because it aborts or hangs on some inputs."""

# pyright: reportMissingImports=false

import operator
import re
import resource
import signal
import sys
from bisect import bisect_left
from io import BytesIO
from pathlib import Path
from subprocess import PIPE, Popen, TimeoutExpired
from typing import Any

import torch
import torch_mlir._mlir_libs
from torch._decomp import decomposition_table
from torch.fx import Graph, GraphModule, Node
from torch_mlir import ir
from torch_mlir.dialects import torch as torch_dialect
from torch_mlir.extras.fx_importer import FxImporter
from xdsl.dialects.builtin import ModuleOp

from xdsl_shard.errors import InputError, RunError
from xdsl_shard.frontends.mlir import parse_module
from xdsl_shard.frontends.pytorch.diagnostics import create_op_error
from xdsl_shard.frontends.pytorch.rewriting import apply_rules, remove_dead_nodes, rewrite_node
from xdsl_shard.frontends.pytorch.unsigned import remove_unsigned_types

MIN_CPU_SECONDS = 5
"""The CPU time that torch-mlir may use on the smallest graph."""

_PIPELINE = (
    "builtin.module(func.func(torch-match-quantized-custom-ops),"
    "torchdynamo-export-to-torch-backend-pipeline,"
    "torch-backend-to-linalg-on-tensors-backend-pipeline)"
)


class _LoweringError(Exception):
    """torch-mlir failed, or produced IR that cannot be read."""


def lower_graph(graph_module: GraphModule, source_name: str) -> ModuleOp:
    """Return linalg IR. An op that torch-mlir fails on is decomposed, if PyTorch can do that."""
    graph = graph_module.graph
    apply_rules(graph)
    while True:
        remove_unsigned_types(graph)
        remove_dead_nodes(graph)
        try:
            return _lower_nodes(graph_module, None, source_name)
        except _LoweringError as error:
            node, cause = _find_failing_node(graph_module, error)
        similar = [x for x in graph.nodes if x.target is node.target and x is not node]
        if not _decompose_node(node):
            values = [x.meta.get("val") for x in node.all_input_nodes]
            types = ", ".join(
                f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}"
                for x in values
                if isinstance(x, torch.Tensor)
            )
            operands = f" on {types}" if types else ""
            raise create_op_error(node, f"torch-mlir cannot lower it{operands}: {cause}")
        for other in similar:
            _decompose_node(other)


def _decompose_node(node: Node) -> bool:
    """Replace `node` by PyTorch's decomposition of its op. Return False if none applies."""
    op: Any = node.target
    history = node.meta.get("decomposed_ops", frozenset())
    if op in history or op not in decomposition_table:
        return False
    previous, following = node.prev, node.next
    try:
        is_replaced = rewrite_node(node, lambda op, *a, **k: decomposition_table[op](*a, **k))
    except InputError, RuntimeError, NotImplementedError, AssertionError, TypeError:
        return False
    while (previous := previous.next) is not following and previous.op != "output":
        previous.meta["decomposed_ops"] = history | {op}
    return is_replaced


def _find_failing_node(graph_module: GraphModule, error: _LoweringError) -> tuple[Node, str]:
    """Return the last node of the shortest prefix that fails to lower, and the cause."""
    nodes = [
        node
        for node in graph_module.graph.nodes
        if node.op == "call_function" and node.target is not operator.getitem
    ]
    causes = {len(nodes) - 1: str(error)}

    def fails_to_lower(index: int) -> bool:
        try:
            _lower_nodes(graph_module, nodes[index + 1], "")
        except _LoweringError as error:
            causes[index] = str(error)
        return index in causes

    if not nodes:
        raise InputError(f"from_torch: torch-mlir failed: {error}")
    index = bisect_left(range(len(nodes) - 1), True, key=fails_to_lower)
    return nodes[index], causes[index]


def _lower_nodes(graph_module: GraphModule, stop: Node | None, source_name: str) -> ModuleOp:
    """Lower the nodes before `stop`, or all of them if it is None."""
    graph = _copy_prefix(graph_module, stop)
    context, bytecode = ir.Context(), BytesIO()
    torch_dialect.register_dialect(context)
    importer = FxImporter(context=context)
    try:
        importer.import_graph_module(GraphModule(graph_module, graph))
        importer.module.operation.write_bytecode(bytecode)
    except MemoryError:
        raise
    except Exception as error:  # The importer raises arbitrary exception types.
        raise _LoweringError(str(error).strip().partition("\n")[0]) from error
    try:
        return parse_module(_run_torch_mlir(bytecode.getvalue(), len(graph.nodes)), source_name)
    except InputError as error:
        raise _LoweringError(f"its output is not supported: {error}") from error


def _copy_prefix(graph_module: GraphModule, stop: Node | None) -> Graph:
    graph, copies = Graph(), {}
    for node in graph_module.graph.nodes:
        if node is stop:
            live = [x for x in copies if x.op != "placeholder" and x.users.keys() - copies.keys()]
            graph.output(
                tuple(copies[x] for x in live if isinstance(x.meta.get("val"), torch.Tensor))
            )
            break
        copies[node] = graph.node_copy(node, copies.__getitem__)
    return graph


def _run_torch_mlir(bytecode: bytes, node_count: int) -> str:
    executable = Path(torch_mlir._mlir_libs.__path__[0], "torch-mlir-opt")
    options = ["--mlir-disable-threading", "--mlir-print-op-on-diagnostic=false"]
    # Some inputs make its patterns loop and allocate forever. Others use a few percent of this.
    cpu_seconds = MIN_CPU_SECONDS + node_count // 50 + len(bytecode) // 2**21
    limits = {
        resource.RLIMIT_CORE: 0,
        resource.RLIMIT_CPU: cpu_seconds,
        resource.RLIMIT_DATA: 2**31 + 2**18 * node_count + 32 * len(bytecode),
    }
    try:
        process = Popen(
            [executable, f"--pass-pipeline={_PIPELINE}", *options],
            stdin=PIPE,
            stdout=PIPE,
            stderr=PIPE,
        )
    except OSError as error:
        raise RunError(f"from_torch: cannot run {executable}: {error.strerror}") from None
    with process:
        try:
            for resource_id, limit in limits.items() if sys.platform == "linux" else ():
                soft, hard = resource.getrlimit(resource_id)
                if soft == resource.RLIM_INFINITY or limit < soft:
                    resource.prlimit(process.pid, resource_id, (limit, hard))
            timeout = None if sys.platform == "linux" else 10 * cpu_seconds
            output, diagnostics = process.communicate(bytecode, timeout)
        except TimeoutExpired:
            raise _LoweringError("it does not terminate") from None
        finally:
            process.kill()
    if process.returncode == 0:
        return output.decode()
    if process.returncode == -signal.SIGXCPU:
        raise _LoweringError(f"it does not terminate within {cpu_seconds} s of CPU time")
    message = re.search(r"error: (.*)", diagnostics.decode(errors="replace"))
    if process.returncode < 0 or message is None:
        raise _LoweringError(f"it crashed with exit status {process.returncode}")
    if message[1].startswith("failed to legalize"):  # It often names an unrelated operand.
        raise _LoweringError("this op, or one of its options, is not implemented")
    raise _LoweringError(message[1][:200])
