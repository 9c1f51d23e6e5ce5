"""Moving the contents of nested modules to the top level, where the passes look for symbols."""

from collections import Counter

from xdsl.dialects.builtin import ModuleOp, StringAttr, SymbolRefAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation
from xdsl.rewriter import InsertPoint, Rewriter

from xdsl_shard.analysis.call_graph import is_public


def _get_symbol_name(op: Operation) -> str | None:
    name = op.get_attr_or_prop("sym_name")
    return name.data if isinstance(name, StringAttr) else None


def _rename_symbols(module: ModuleOp, new_names: dict[str, str]) -> None:
    for op in module.walk():
        for attributes in (op.properties, op.attributes):
            for key, value in attributes.items():
                if isinstance(value, SymbolRefAttr) and value.string_value() in new_names:
                    attributes[key] = SymbolRefAttr(new_names[value.string_value()])
                elif key == "sym_name" and op.parent_op() is module:
                    name = _get_symbol_name(op) or ""
                    attributes[key] = StringAttr(new_names.get(name, name))


def flatten_modules(module: ModuleOp) -> None:
    """
    Replace each nested module that has functions with its contents.

    A symbol whose name is not unique gets its module's name as a prefix: `@encoder.main`. If
    `module` has a public function of its own, only a nested `@main` stays public.
    """
    children = [op for op in module.ops if isinstance(op, ModuleOp)]
    children = [child for child in children if any(isinstance(x, FuncOp) for x in child.walk())]
    if not children:
        return
    for child in children:
        flatten_modules(child)
    symbols = [op for scope in (module, *children) for op in scope.ops if op not in children]
    name_counts = Counter(map(_get_symbol_name, symbols))
    has_entry = any(isinstance(op, FuncOp) and is_public(op) for op in module.ops)
    for index, child in enumerate(children):
        prefix, new_names = _get_symbol_name(child) or f"module{index}", dict[str, str]()
        for op in child.ops:
            if (name := _get_symbol_name(op)) is not None and name_counts[name] > 1:
                new_name = f"{prefix}.{name}"
                while new_name in name_counts:
                    new_name += "_"
                new_names[name], name_counts[new_name] = new_name, 1
            if has_entry and isinstance(op, FuncOp) and name != "main":
                op.sym_visibility = StringAttr("private")
        _rename_symbols(child, new_names)
        Rewriter.inline_block(child.body.block, InsertPoint.before(child))
        Rewriter.erase_op(child)
