"""The `shard-annotate` pass, which converts a plan to sharding annotations."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral

from xdsl.context import Context
from xdsl.dialects import func
from xdsl.dialects.builtin import ArrayAttr, ModuleOp, NameLoc, StringAttr
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from xdsl_shard.dialects.element_types import get_static_shape
from xdsl_shard.dialects.functions import entry_function
from xdsl_shard.dialects.index_builder import IndexBuilder
from xdsl_shard.dialects.locations import attach_cause, describe_op
from xdsl_shard.dialects.shard import GridOp, ShardingOp, ShardOp, adopt_stock_ops
from xdsl_shard.errors import require_type
from xdsl_shard.layout import Axes, Layout
from xdsl_shard.layout.plan import ArgumentName, Plan, get_aliases
from xdsl_shard.rules.builder import build_tensor_type
from xdsl_shard.rules.rule import TensorUse, get_tensor_uses, is_tensor
from xdsl_shard.transforms.nested_modules import flatten_modules
from xdsl_shard.transforms.normalize import normalize_module
from xdsl_shard.transforms.value_names import compute_value_names, format_operand_name

NAME_ATTRIBUTE = "shard.name"
"""The name of an argument, for names that are not valid SSA names, such as `0.weight`."""

ALIASES_ATTRIBUTE = "shard.aliases"
"""An array of alternative names of an argument, such as a tied weight."""

_AnnotationTargets = dict[tuple[str, ...], SSAValue | TensorUse]
"""The values and uses that one table of a plan can annotate, keyed by all their names."""


@dataclass(frozen=True)
class ShardAnnotatePass(ModulePass):
    """Turns a plan into `shard.grid`, `shard.sharding` and `shard.shard`."""

    name = "shard-annotate"

    plan: str
    entry: str | None = None

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        flatten_modules(op)
        apply_plan(op, Plan.load(self.plan), entry_function(op, self.entry))


def get_argument_names(function: func.FuncOp, plan: Plan | None = None) -> tuple[str, ...]:
    """Return the argument names of `function`: `plan.names` if set, else the declared names."""
    declared = _get_declared_names(function)
    if plan is None or plan.names is None:
        return declared
    names = list(plan.names)
    if len(names) > len(declared):  # As in a `state_dict`, which lists a tied weight twice.
        primary_names = {alias: name for name in declared for alias in get_aliases(name)}
        names = list(dict.fromkeys(primary_names.get(name, name) for name in names))
    if len(names) != len(declared):
        mismatch = f"{len(plan.names)} names, but @{function.sym_name.data} has {len(declared)}"
        plan.raise_error(f"'names' has {mismatch} arguments")
    listed = set(names)
    for index, (name, declared_name) in enumerate(zip(names, declared)):
        if get_aliases(declared_name) and name in (
            all_names := (declared_name, *get_aliases(declared_name))
        ):
            names[index] = ArgumentName(name, [str(x) for x in all_names if x not in listed])
    return tuple(names)


def _get_declared_names(function: func.FuncOp) -> tuple[str, ...]:
    hints = [
        x.location.desc.data if isinstance(x.location, NameLoc) else x.name_hint
        for x in function.args
    ]
    for index, attributes in enumerate(function.arg_attrs or ()):
        if isinstance(name_attribute := attributes.data.get(NAME_ATTRIBUTE), StringAttr):
            hints[index] = name_attribute.data
    counts = Counter(hints)
    names = [h if h and counts[h] == 1 else f"arg{i}" for i, h in enumerate(hints)]
    for index, attributes in enumerate(function.arg_attrs or ()):
        if isinstance(aliases := attributes.data.get(ALIASES_ATTRIBUTE), ArrayAttr):
            alias_names = [x.data for x in aliases if isinstance(x, StringAttr)]
            names[index] = ArgumentName(names[index], alias_names)
    return tuple(names)


def annotate(
    value: SSAValue, grid: GridOp, split_axes: Sequence[Sequence[int]], origin: str | None = None
) -> ShardOp:
    """Annotate `value` with the sharding `split_axes`, for its producer and all of its users."""
    require_type("value", value, SSAValue, "an SSAValue")
    require_type("grid", grid, GridOp, "a GridOp")
    for axes in split_axes if isinstance(split_axes, Iterable) else [split_axes]:
        require_type("split_axes", axes, Iterable, "a list of axis numbers for each dimension")
        for axis in axes:
            require_type("split_axes", axis, Integral, "axis numbers")
    owner = value.owner
    point = InsertPoint.at_start(owner) if isinstance(owner, Block) else InsertPoint.after(owner)
    sharding = ShardingOp(grid, split_axes)
    annotation = ShardOp(value, sharding)
    value.replace_uses_with_if(annotation.result, lambda use: use.operation is not annotation)
    Rewriter.insert_op([sharding, annotation], point)
    if origin is not None:
        annotation.location = attach_cause(annotation.location, origin)
    return annotation


def build_reshard_module(source: Layout, target: Layout, element: Attribute) -> ModuleOp:
    """Return a module that reshards a tensor from layout `source` to layout `target`."""
    block = Block(arg_types=[build_tensor_type(element, source.shape)])
    value: SSAValue = block.args[0]
    for layout in (source, target):
        sharding = ShardingOp.from_layout(layout, IndexBuilder(block.add_op))
        block.add_ops(
            [sharding, annotation := ShardOp(value, sharding, value is not block.args[0])]
        )
        value = annotation.result
    block.add_op(func.ReturnOp(value))
    function = func.FuncOp("main", (block.arg_types, block.arg_types), Region(block))
    return ModuleOp([GridOp.from_grid(source.grid), function])


def apply_plan(module: ModuleOp, plan: Plan, function: func.FuncOp) -> None:
    grid = get_or_create_grid(module, plan)
    if plan.values:
        normalize_for_plan(module, function, grid)
    annotate_from_plan(module, plan, function, grid)
    if not any(isinstance(op, ShardOp) for op in module.walk()):
        _annotate_first_tensor(function, grid)


def normalize_for_plan(module: ModuleOp, function: func.FuncOp, grid: GridOp) -> None:
    """Normalize `module` to the form in which plans name intermediate values, for any splits."""
    # `normalize_module` skips unannotated programs.
    marker = _annotate_first_tensor(function, grid)
    normalize_module(module)
    if marker is not None and marker.parent is not None:
        sharding = marker.sharding.owner
        Rewriter.replace_op(marker, [], [marker.src])
        assert isinstance(sharding, ShardingOp)
        Rewriter.erase_op(sharding)


def annotate_from_plan(module: ModuleOp, plan: Plan, function: func.FuncOp, grid: GridOp) -> None:
    """
    Annotate the values that `plan` lists. `module` must be normalized if `plan.values` is set.
    """
    names = get_argument_names(function, plan)
    intermediate_targets = (
        _get_intermediate_targets(compute_value_names(module, function, names))
        if plan.values
        else {}
    )
    terminator = function.body.blocks[-1].last_op
    assert terminator is not None
    tables: dict[str, _AnnotationTargets] = {
        "arguments": {
            (name, *get_aliases(name), f"arg{x.index}"): x for name, x in zip(names, function.args)
        },
        "results": {
            (f"result{i}",): TensorUse(terminator, i) for i in range(len(terminator.operands))
        },
        "values": intermediate_targets,
    }
    for table, targets in tables.items():
        candidates = list(targets)
        entries = sorted(
            plan.resolve_entries(table, candidates).items(), reverse=table == "arguments"
        )
        for index, (key, axes) in entries:
            name, target = candidates[index][0], targets[candidates[index]]
            value = target.value if isinstance(target, TensorUse) else target
            if not _check_split_axes(plan, f"[{table}] '{key}'", name, value, axes):
                continue
            if isinstance(target, TensorUse):
                _annotate_use(target, grid, axes, f"'{name}'")
            else:
                _check_annotation_conflict(plan, name, value, axes)
                annotate(value, grid, axes, f"'{name}'")


def _get_intermediate_targets(names: Mapping[SSAValue, str]) -> _AnnotationTargets:
    """
    Return the values in `names` and their producers' tensor uses. A unique SSA name is an alias.
    """
    hints = Counter(value.name_hint for value in names)
    targets: _AnnotationTargets = {}
    for value, name in names.items():
        all_names = (name, hint) if (hint := value.name_hint) and hints[hint] == 1 else (name,)
        targets[all_names] = value
        if isinstance(op := value.owner, Operation) and value is next(
            filter(is_tensor, op.results)
        ):
            for use in get_tensor_uses(op):
                targets[
                    tuple(format_operand_name(alias, use.operand_index) for alias in all_names)
                ] = use
    return targets


def _annotate_use(use: TensorUse, grid: GridOp, axes: Sequence[Axes], origin: str) -> None:
    sharding = ShardingOp(grid, axes)
    annotation = ShardOp(use.value, sharding, annotate_for_users=True)
    annotation.location = attach_cause(use.user.location, origin)
    Rewriter.insert_op([sharding, annotation], InsertPoint.before(use.user))
    use.user.operands[use.operand_index] = annotation.result


def _annotate_first_tensor(function: func.FuncOp, grid: GridOp) -> ShardOp | None:
    """
    Annotate the first tensor of `function` as replicated, which records that it runs on `grid`.
    """
    ops = function.body.blocks[0].ops
    values = (*function.args, *(result for op in ops for result in op.results))
    value = next(filter(is_tensor, values), None)
    return None if value is None else annotate(value, grid, ())


def get_or_create_grid(module: ModuleOp, plan: Plan) -> GridOp:
    """
    Return the grid op in `module` that matches `plan`, or create one if there is no grid op. `plan`
    supplies the axis names and any `?` sizes.
    """
    adopt_stock_ops(module)
    plan_grid, grids = plan.device_grid, [op for op in module.ops if isinstance(op, GridOp)]
    for op in grids:
        shape = op.grid.shape
        if len(shape) == len(plan_grid.shape) and all(
            actual == expected or not isinstance(actual, int)
            for actual, expected in zip(shape, plan_grid.shape)
        ):
            named_grid = GridOp(op.grid.name, plan_grid.shape, plan_grid.axis_names)
            op.properties["shape"] = named_grid.shape
            op.attributes.update(named_grid.attributes)
            return op
    if grids:
        sizes = "x".join(map(str, plan_grid.shape))
        plan.raise_error(
            f"its grid is {sizes}, which does not match {describe_op(grids[0])} "
            f"@{grids[0].grid.name}"
        )
    used_names = {str(op.properties.get("sym_name")).strip('"') for op in module.ops}
    name = next(
        name for n in range(len(used_names) + 1) if (name := "grid" + "_" * n) not in used_names
    )
    grid = GridOp(name, plan_grid.shape, plan_grid.axis_names)
    Rewriter.insert_op(grid, InsertPoint.at_start(module.body.block))
    return grid


def _check_split_axes(
    plan: Plan, entry_description: str, name: str, value: SSAValue, axes: tuple[Axes, ...]
) -> bool:
    """
    Reject `axes` if `value` lacks a dimension they split. Return False for a scalar, which is
    always replicated.
    """
    if any(axes[len(get_static_shape(value.type)) :]) or (any(axes) and not is_tensor(value)):
        dim = max(dim for dim, dim_axes in enumerate(axes) if dim_axes)
        plan.raise_error(
            f"{entry_description} splits dimension {dim}, but '{name}' is {value.type}"
        )
    return is_tensor(value)


def _check_annotation_conflict(
    plan: Plan, name: str, value: SSAValue, axes: tuple[Axes, ...]
) -> None:
    """Reject `plan` if `value` already has an annotation with split axes other than `axes`."""
    for use in value.uses:
        op: Operation = use.operation
        if (
            isinstance(op, ShardOp)
            and not op.for_users
            and isinstance(op.sharding.owner, ShardingOp)
        ):
            declared_axes = {dim: a for dim, a in enumerate(op.sharding.owner.axes_by_dim) if a}
            if declared_axes != {dim: a for dim, a in enumerate(axes) if a}:
                plan.raise_error(f"its split of '{name}' conflicts with {describe_op(op)}")
