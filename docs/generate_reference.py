"""Write the generated pages of docs/reference/. `make docs` runs this script."""

import ast
import inspect
import sys
import textwrap
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import groupby, pairwise
from pathlib import Path

from xdsl.dialects.builtin import ModuleOp
from xdsl.interpreter import Interpreter, InterpreterFunctions
from xdsl.passes import ModulePass

import xdsl_shard
from xdsl_shard.rules import control_flow
from xdsl_shard.rules.registry import find_rule_factory
from xdsl_shard.transforms.to_linalg import LOWERINGS
from xdsl_shard.universe import UNIVERSE

OUTPUT_DIRECTORY = Path(__file__).parent / "reference"
LINE_WIDTH = 100

OPS_INTRODUCTION = """\
# Supported ops

`make docs` generates this page from the rule registry.

An op that is not listed has no sharding rule. If it has an implementation, it runs replicated on
gathered operands, with a warning that gives the bytes received; `--strict` makes that an error.
[Extending](../guide/extending.md) shows how to add a rule. Ops on scalars run on every device."""

PASSES_INTRODUCTION = """\
# Passes

`make docs` generates this page from the registered passes.

Installing the package adds these passes to `xdsl-opt`. Options go in braces, as in
`-p 'shard-annotate{plan="p.toml"},sharding-propagation{traversal=forward}'`.
[Architecture](../internals/architecture.md#stages) gives their order, and
[execution](../internals/execution.md#optimization-passes) the details of `shard-optimize`.
[Plans](../guide/plans.md#what-propagation-chooses) explains propagation and its `traversal`."""

API_INTRODUCTION = """\
# Python API

`make docs` generates this page from the signatures and docstrings of the names in `xdsl_shard`.
The [Python guide](../guide/python.md) has examples. Methods that only override an xDSL hook, such
as `verify_` and `apply`, are omitted."""

XDSL_HOOKS = ("apply", "verify_")
DOCUMENTED_SPECIAL_METHODS = ("__init__", "__call__")

type Definition = ast.FunctionDef | ast.ClassDef


def join_paragraphs(paragraphs: Iterable[str | None]) -> str:
    return "\n\n".join(filter(None, paragraphs)) + "\n"


def format_op_list(op_names: Iterable[str]) -> str:
    """Return a Markdown list with one item for each dialect."""
    lines = []
    for dialect, group in groupby(sorted(op_names), lambda name: name.partition(".")[0]):
        ops = ", ".join(f"`{name.partition('.')[2]}`" for name in group)
        lines += textwrap.wrap(f"- **{dialect}:** {ops}", LINE_WIDTH, subsequent_indent="  ")
    return "\n".join(lines)


def render_ops_page() -> str:
    context = xdsl_shard.make_context()
    dialects = ("arith", "complex", "linalg", "math", "tensor", "tm_tensor")
    op_types = [op for name in dialects for op in context.get_dialect(name).operations]
    xdsl_shard.register_reference(interpreter := Interpreter(ModuleOp([])))
    implemented = interpreter._impls._impl_dict
    control_ops = control_flow.LOOPS + control_flow.BRANCHES
    sections = {
        "With a sharding rule": [
            op.name
            for op in op_types
            if find_rule_factory(op) and (op in implemented or "tm_" in op.name)
        ],
        "Control flow": [*(op.name for op in control_ops if op in implemented), "func.call"],
        "Lowered to the ops above": LOWERINGS,
    }
    return join_paragraphs(
        [OPS_INTRODUCTION, *(f"## {k}\n\n{format_op_list(v)}" for k, v in sections.items())]
    )


@cache
def parse_definitions(module_name: str) -> dict[str, Definition]:
    """Return a module's top-level functions and classes. Only the AST has field docstrings."""
    tree = ast.parse(inspect.getsource(sys.modules[module_name]))
    return {x.name: x for x in tree.body if isinstance(x, ast.FunctionDef | ast.ClassDef)}


def get_definition(value) -> Definition:
    return parse_definitions(value.__module__)[value.__name__]


def get_class_definitions(cls: type) -> list[Definition]:
    """Return the definitions of `cls` and of its base classes in this package, bases first."""
    bases = [x for x in reversed(cls.__mro__) if x.__module__.startswith("xdsl_shard.")]
    return list(dict.fromkeys(map(get_definition, bases)))


def iterate_fields(cls: type) -> Iterator[tuple[str, str, str, str]]:
    """Yield the name, type, default and docstring of each public annotated attribute."""
    for definition in get_class_definitions(cls):
        for node, successor in pairwise([*definition.body, None]):
            match node, successor:
                case ast.AnnAssign(), ast.Expr(ast.Constant(str(docstring))):
                    pass
                case ast.AnnAssign(), _:
                    docstring = ""
                case _:
                    continue
            name, annotation = ast.unparse(node.target), ast.unparse(node.annotation)
            if not name.startswith("_") and not annotation.startswith("ClassVar"):
                yield name, annotation, format_default(node.value), " ".join(docstring.split())


def format_default(value: ast.expr | None) -> str:
    """Return the source of a default value, without the `dataclasses.field` call around it."""
    match value:
        case None:
            return ""
        case ast.Call(func=ast.Name("field")):
            keywords = {x.arg: ast.unparse(x.value) for x in value.keywords}
            factory = keywords.get("default_factory")
            return f"{factory}()" if factory else keywords.get("default", "")
        case _:
            return ast.unparse(value)


def format_field_table(cls: type, heading: str) -> str | None:
    rows = [
        [*(f"`{code}`" if code else "" for code in code_cells), docstring]
        for *code_cells, docstring in iterate_fields(cls)
    ]
    lines = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in rows]
    header = [f"| {heading} | Type | Default | Description |", "|---|---|---|---|"]
    return "\n".join(header + lines) if rows else None


def render_passes_page() -> str:
    paragraphs = [PASSES_INTRODUCTION]
    for name, load_pass in UNIVERSE.all_passes.items():
        cls = load_pass()
        docstring = ast.get_docstring(get_definition(cls))
        paragraphs += [f"## `{name}`", docstring, format_field_table(cls, "Option")]
    return join_paragraphs(paragraphs)


def format_signature(function: ast.FunctionDef, name: str) -> str:
    """Return a code block with the signature, without `self` or `cls`."""
    decorators = [ast.unparse(x) for x in function.decorator_list]
    result = "" if function.returns is None else ast.unparse(function.returns)
    if any(x.endswith("property") for x in decorators):
        return f"```python\n{name}{result and ': '}{result}\n```"
    arguments = function.args
    positional = [*arguments.posonlyargs, *arguments.args]
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults

    def format_parameter(parameter: ast.arg, default: ast.expr | None) -> str:
        return ast.unparse(parameter) + ("" if default is None else f" = {ast.unparse(default)}")

    parameters = [
        format_parameter(parameter, default)
        for parameter, default in zip(positional, defaults)
        if parameter.arg not in ("self", "cls")
    ]
    if arguments.vararg or arguments.kwonlyargs:
        parameters.append("*" + (ast.unparse(arguments.vararg) if arguments.vararg else ""))
    parameters += map(format_parameter, arguments.kwonlyargs, arguments.kw_defaults)
    if arguments.kwarg:
        parameters.append("**" + ast.unparse(arguments.kwarg))
    suffix = f" -> {result}" if result and function.name != "__init__" else ""
    signature = f"{name}({', '.join(parameters)}){suffix}"
    if len(signature) > LINE_WIDTH:
        signature = "\n".join([f"{name}(", *(f"    {x}," for x in parameters), f"){suffix}"])
    prefix = "".join(f"@{x}\n" for x in decorators if x in ("classmethod", "staticmethod"))
    return f"```python\n{prefix}{signature}\n```"


def is_documented_method(cls: type, method: ast.FunctionDef) -> bool:
    if method.name.startswith("_"):
        return method.name in DOCUMENTED_SPECIAL_METHODS
    is_op_implementation = issubclass(cls, InterpreterFunctions) and method.name.startswith("run_")
    is_setter = any(ast.unparse(x).endswith(".setter") for x in method.decorator_list)
    return not (method.name in XDSL_HOOKS or is_op_implementation or is_setter)


def describe_class(cls: type) -> Iterator[str | None]:
    """Yield the paragraphs for a class: its docstring, fields and public methods."""
    yield ast.get_docstring(get_definition(cls))
    if issubclass(cls, ModulePass):
        yield f"The pass [`{cls.name}`](passes.md#{cls.name}). Its options are keyword arguments."
        return
    yield format_field_table(cls, "Field")
    methods = {
        node.name: node
        for definition in get_class_definitions(cls)
        for node in definition.body
        if isinstance(node, ast.FunctionDef) and is_documented_method(cls, node)
    }
    for name, method in methods.items():
        qualified_name = cls.__name__ if name == "__init__" else f"{cls.__name__}.{name}"
        yield format_signature(method, qualified_name)
        yield ast.get_docstring(method)


def render_api_page() -> str:
    values = {name: getattr(xdsl_shard, name) for name in sorted(xdsl_shard.__all__)}
    functions, classes = ["## Functions"], ["## Classes"]
    for name, value in values.items():
        if inspect.isclass(value):
            classes += [f"### `{name}`", *describe_class(value)]
        else:
            function = get_definition(value)
            signature = format_signature(function, name)
            functions += [f"### `{name}`", signature, ast.get_docstring(function)]
    return join_paragraphs([API_INTRODUCTION, *functions, *classes])


RENDERERS = {"ops.md": render_ops_page, "passes.md": render_passes_page, "api.md": render_api_page}

if __name__ == "__main__":
    for file_name, render_page in RENDERERS.items():
        (OUTPUT_DIRECTORY / file_name).write_text(render_page(), encoding="utf-8")
