"""Tracing a module into a functional graph of ATen ops, with its weights as arguments."""

# pyright: reportMissingImports=false

import inspect
import traceback
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode, is_fake
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode
from torch_mlir.extras.fx_decomp_util import get_decomposition_table

from xdsl_shard.errors import InputError
from xdsl_shard.frontends.pytorch.diagnostics import format_source_line
from xdsl_shard.frontends.pytorch.nested import (
    find_tensors,
    may_hide_tensors,
    preserve_state,
    replace_tensors,
    walk_objects,
)
from xdsl_shard.frontends.pytorch.rewriting import add_constant
from xdsl_shard.layout.plan import ArgumentName

SUPPORTED_DTYPES = {
    *(torch.bool, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.uint8, torch.uint16, torch.uint32, torch.uint64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex64, torch.complex128),
}
_UNREGISTERED_UPDATE_MESSAGE = (
    "forward updates a tensor that is neither an input nor a buffer; use register_buffer for it"
)


@dataclass(frozen=True)
class TracedModule:
    """A traced graph, with the names and dtypes of its signature."""

    graph_module: GraphModule
    argument_names: tuple[ArgumentName, ...]
    argument_dtypes: list[torch.dtype]
    result_dtypes: list[torch.dtype]
    updated_names: list[str]
    """The inputs and buffers whose new values are the last results."""


@dataclass(frozen=True)
class _Weight:
    """A parameter or buffer, and every entry of `_parameters` or `_buffers` that references it."""

    tensor: torch.Tensor
    names: list[str]
    entries: list[tuple[dict[str, Any], str]]


def trace_module(
    module: torch.nn.Module, example_inputs: Sequence[object] | Mapping[str, object]
) -> TracedModule:
    inputs, positional_names = _name_inputs(module, example_inputs)
    input_tensors = [x for name, value in inputs.items() for x in find_tensors(value, name)]
    weights = _find_weights(module)
    tensors = [*input_tensors, *((weight.names[0], weight.tensor) for weight in weights)]
    for name, tensor in tensors:
        _check_tensor(name, tensor)
    names = [ArgumentName(name) for name, _ in input_tensors]
    with preserve_state(module, inputs):
        saved_names = set(module.state_dict(keep_vars=True))
        for weight in weights:
            name, *aliases = sorted(weight.names, key=lambda x: x not in saved_names)
            names.append(ArgumentName(name, aliases))
        _check_unique_names(names)
        assigned_names: list[str] = []
        wrapper = _FlatModule(module, inputs, positional_names, weights, names, assigned_names)
        program = _export_program(wrapper, [tensor for _, tensor in tensors])

    graph_module = program.graph_module
    graph, signature = graph_module.graph, program.graph_signature
    nodes = {node.name: node for node in graph.find_nodes(op="placeholder")}
    arguments = dict(zip(names, (nodes[name] for name in signature.user_inputs), strict=True))
    results, updates = _split_outputs(program, arguments, assigned_names)

    def replace_placeholder(node: Node, replacement: Node) -> None:
        results[:] = [replacement if x is node else x for x in results]
        updates.update({name: replacement for name, x in updates.items() if x is node})
        node.replace_all_uses_with(replacement)
        graph.erase_node(node)

    # A closure or a list may reference a weight directly, and then it is traced as a constant.
    weight_names = {
        _get_view_key(x.tensor): n for x, n in zip(weights, names[len(input_tensors) :])
    }
    first_op = next(node for node in graph.nodes if node.op != "placeholder")
    with graph.inserting_before(first_op):
        for spec in signature.input_specs:
            if spec.kind != InputKind.USER_INPUT:
                node, tensor = nodes[spec.arg.name], program.constants.get(spec.target or "")
                if not isinstance(tensor, torch.Tensor):
                    raise InputError(f"from_torch: '{spec.target}' cannot be exported")
                name = weight_names.get(_get_view_key(tensor))
                replace_placeholder(
                    node, arguments[name] if name else add_constant(graph, tensor, node.meta["val"])
                )
        # Non-persistent buffers are in no checkpoint, so they are arguments only if updated.
        for name, (_, tensor) in list(zip(names, tensors))[len(input_tensors) :]:
            if name not in saved_names and name not in updates:
                node = arguments.pop(name)
                replace_placeholder(node, add_constant(graph, tensor, node.meta["val"]))
    results += updates.values()
    graph.output_node().args = (tuple(results),)
    return TracedModule(
        graph_module,
        tuple(arguments),
        [node.meta["val"].dtype for node in arguments.values()],
        [node.meta["val"].dtype for node in results],
        [str(name) for name in updates],
    )


def _get_view_key(tensor: torch.Tensor) -> tuple[object, ...]:
    """Return a key that is equal for a tensor and its `detach()`."""
    storage = tensor.untyped_storage()._cdata
    return storage, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


class _FlatModule(torch.nn.Module):
    """Takes the inputs' tensors and then the weights. Returns the results, then assigned values."""

    def __init__(
        self,
        module: torch.nn.Module,
        inputs: Mapping[str, object],
        positional_names: Sequence[str],
        weights: Sequence[_Weight],
        names: Sequence[str],
        assigned_names: list[str],
    ) -> None:
        """A call fills `assigned_names` with the nested inputs and buffers that it assigns to."""
        super().__init__()

        # A closure, so that `torch.export` does not treat `module` as a submodule and modify it.
        def call_module(values: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
            traced = dict(zip(names, values))
            provided = {
                name: replace_tensors(value, name, traced, {}) for name, value in inputs.items()
            }
            weight_names = names[len(names) - len(weights) :]
            for name, weight in zip(weight_names, weights):
                for registry, key in weight.entries:
                    registry[key] = traced[name]
            keywords = {k: x for k, x in provided.items() if k not in positional_names}
            with _ConstantGuard():
                results = _flatten_results(module(*map(provided.get, positional_names), **keywords))
            # A cache that is both passed and returned is among the results already.
            returned = {id(tensor) for tensor in results}
            assigned = {
                path: tensor
                for name, value in provided.items()
                for path, tensor in find_tensors(value, name)
                if tensor is not traced.get(path) and id(tensor) not in returned
            }
            for name, weight in zip(weight_names, weights):
                for registry, key in weight.entries:
                    if torch.is_tensor(new := registry.get(key)) and new is not traced[name]:
                        assigned[name] = new
            assigned_names[:] = assigned
            return (*results, *assigned.values())

        self.call_module = call_module

    def forward(self, *values: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return self.call_module(values)


class _ConstantGuard(TorchDispatchMode):
    """Rejects a write to a real tensor, which `torch.export` would perform before it fails."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if isinstance(func, torch._ops.OpOverload) and func._schema.is_mutable:
            for index, parameter in enumerate(func._schema.arguments):
                if parameter.alias_info is not None and parameter.alias_info.is_write:
                    value = args[index] if index < len(args) else kwargs.get(parameter.name)
                    if not all(is_fake(tensor) for _, tensor in find_tensors(value, "")):
                        frames = [(x.filename, x.lineno) for x in traceback.extract_stack()]
                        raise InputError(
                            f"{format_source_line(frames)}: {func}: {_UNREGISTERED_UPDATE_MESSAGE}"
                        )
        return func(*args, **kwargs)


def _flatten_results(results: object) -> list[torch.Tensor]:
    for value in walk_objects(results):
        if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
            raise InputError(
                "from_torch: forward returns a Python number that depends on a tensor's values; "
                "return the tensor instead"
            )
        if may_hide_tensors(value):
            raise InputError(
                f"from_torch: forward returns a {type(value).__name__}, whose tensors cannot be "
                "exported; return them in a tuple, list, dict or object"
            )
    return [tensor for _, tensor in find_tensors(results, "result")]


def _export_program(wrapper: _FlatModule, tensors: Sequence[torch.Tensor]) -> ExportedProgram:
    """Trace on fake tensors, which have no data and do not alias one another."""
    with FakeTensorMode(
        allow_non_fake_inputs=True, shape_env=ShapeEnv(tracked_fakes=[]), export=True
    ):
        examples = tuple(
            torch.empty_like(torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cpu"))
            for x in tensors
        )
    try:
        return torch.export.export(wrapper, examples).run_decompositions(get_decomposition_table())
    except InputError, MemoryError:
        raise
    except Exception as error:  # From the user's `forward`, or from any layer of PyTorch.
        frames = traceback.extract_tb(error.__traceback__)
        location = format_source_line([(frame.filename, frame.lineno) for frame in frames])
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"{location}: torch.export failed with {type(error).__name__}: {cause}"
        ) from error


def _split_outputs(
    program: ExportedProgram, arguments: Mapping[ArgumentName, Node], assigned_names: Sequence[str]
) -> tuple[list[Node], dict[str, Node]]:
    """Return the results of `forward`, and the new value of each updated argument, in order."""
    names: dict[str | None, str] = {node.name: name for name, node in arguments.items()}
    outputs: Any = program.graph.output_node().args[0]
    results: list[Node] = []
    updates: dict[str, Node] = {}
    for spec, node in zip(program.graph_signature.output_specs, outputs, strict=True):
        if spec.kind == OutputKind.USER_OUTPUT:
            results.append(node)
        elif spec.kind == OutputKind.USER_INPUT_MUTATION and spec.target in names:
            updates[names[spec.target]] = node
        else:
            raise InputError(f"from_torch: {_UNREGISTERED_UPDATE_MESSAGE}")
    result_count = len(results) - len(assigned_names)
    updates |= zip(assigned_names, results[result_count:])
    return results[:result_count], {x: updates[x] for x in arguments if x in updates} | updates


def _name_inputs(
    module: torch.nn.Module, example_inputs: Any
) -> tuple[dict[str, object], list[str]]:
    """Return the inputs by name, and the names of those that are positional."""
    if isinstance(example_inputs, Mapping):
        return dict(example_inputs), []
    is_sequence = isinstance(example_inputs, Sequence | Iterator) or may_hide_tensors(
        example_inputs
    )
    values = list(example_inputs) if is_sequence else [example_inputs]
    parameters = inspect.signature(module.forward).parameters.values()
    declared = [
        p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
    ]
    names = [declared[i] if i < len(declared) else f"input{i}" for i in range(len(values))]
    _check_unique_names([ArgumentName(name) for name in names])
    return dict(zip(names, values)), names


def _find_weights(module: torch.nn.Module) -> list[_Weight]:
    """Return the parameters and then the buffers. A tensor with several names occurs once."""
    weights: dict[int, _Weight] = {}
    for registry_name in ("_parameters", "_buffers"):
        for prefix, submodule in module.named_modules(remove_duplicate=False):
            registry = getattr(submodule, registry_name)
            for key, tensor in registry.items():
                if tensor is not None:
                    weight = weights.setdefault(id(tensor), _Weight(tensor, [], []))
                    weight.names.append(f"{prefix}.{key}" if prefix else key)
                    weight.entries.append((registry, key))
    return list(weights.values())


def _check_tensor(name: str, tensor: torch.Tensor) -> None:
    if torch.nn.parameter.is_lazy(tensor):
        raise InputError(f"from_torch: '{name}' is uninitialized; call the module once first")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise InputError(f"from_torch: '{name}' is sparse or nested; expected a dense tensor")
    if tensor.dtype not in SUPPORTED_DTYPES:
        raise InputError(f"from_torch: '{name}' has dtype {tensor.dtype}, which is not supported")


def _check_unique_names(names: Sequence[ArgumentName]) -> None:
    counts = Counter(alias for name in names for alias in (name, *name.aliases))
    if duplicates := [name for name, count in counts.items() if count > 1]:
        raise InputError(
            f"from_torch: '{duplicates[0]}' names two inputs, or an input and a weight"
        )
