"""Resolution of a program's grid from its IR, its plan, the `grid` option or the rank count."""

import re
from collections.abc import Iterable, Sequence
from math import prod

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp

from xdsl_shard.dialects.locations import describe_op
from xdsl_shard.dialects.shard import GridOp, GridUserOp, ShardingOp, adopt_stock_ops
from xdsl_shard.errors import InputError, require_type
from xdsl_shard.layout import Grid
from xdsl_shard.layout.grid import MAX_DEVICES
from xdsl_shard.layout.integers import are_static
from xdsl_shard.layout.plan import Plan
from xdsl_shard.transforms.entry_specialization import prune_to_entry


def resolve_grid(
    module: ModuleOp,
    entry: FuncOp,
    plan: Plan | None = None,
    sizes: Sequence[int] | None = None,
    rank_count: int | None = None,
    spmd: bool = False,
) -> Grid:
    """
    Return the grid that `entry` runs on.

    Also remove the functions that `entry` does not reach from `module`, and set the dynamic sizes
    of its grid.
    """
    used_grids = prune_to_entry(module, entry)
    if not spmd:
        _require_global_program(module)
    elif plan is not None:
        plan.raise_error("a per-device program takes no plan")
    declared_grids = used_grids or [op for op in module.ops if isinstance(op, GridOp) and spmd]
    if sizes is not None and (declared_grids or not (spmd or plan)):
        set_grid_shape(module, sizes)
    if plan is not None:
        require_same_grid(plan, sizes)
        grid = plan.device_grid
    elif declared_grids:
        grid = _infer_dynamic_size(module, declared_grids[0], rank_count)
    else:
        grid = Grid(tuple(sizes or (rank_count if rank_count and spmd else 1,)))
    if rank_count not in (None, grid.size):
        raise InputError(
            f"{describe_op(entry)}: the program is for {grid.size} device(s), "
            f"but there are {rank_count} rank(s)"
        )
    return grid


def _require_global_program(module: ModuleOp) -> None:
    """Raise `InputError` if `module` has an op that is valid only in a per-device program."""
    for op in module.walk():
        is_global = not isinstance(op, GridUserOp) or op.name in (
            ShardingOp.name,
            "shard.grid_shape",
        )
        if not is_global or op.dialect_name() == "mpi":
            raise InputError(f"{describe_op(op)}: this is a per-device program; run it with --spmd")


def _infer_dynamic_size(module: ModuleOp, op: GridOp, rank_count: int | None) -> Grid:
    """Return the grid of `op`, with a single dynamic size inferred from `rank_count`."""
    shape = op.grid.shape
    static_size = prod(filter(are_static, shape))
    if rank_count and sum(not are_static(n) for n in shape) == 1 and rank_count % static_size == 0:
        set_grid_shape(module, [n if are_static(n) else rank_count // static_size for n in shape])
    if not are_static(*op.grid.shape):
        raise InputError(f"{describe_op(op)}: @{op.grid.name} has `?` sizes; set them with --grid")
    return op.grid


def require_same_grid(plan: Plan, sizes: Sequence[int] | None) -> None:
    """Raise `InputError` if `sizes` is provided and differs from the grid shape of `plan`."""
    if sizes is not None and tuple(sizes) != plan.device_grid.shape:
        plan.raise_error(f"its grid differs from the provided grid {'x'.join(map(str, sizes))}")


def parse_grid(grid: str | Sequence[int]) -> tuple[int, ...]:
    """Return the axis sizes of `grid`, which is a string such as `2x3` or a sequence."""
    require_type("grid", grid, Iterable, "sizes, such as '2x3' or [2, 3]")
    parts = grid.split("x") if isinstance(grid, str) else [str(size) for size in grid]
    if not parts or not all(part.isascii() and part.isdigit() and int(part) for part in parts):
        raise InputError(f"grid {grid!r}: expected positive sizes, such as 2x3")
    sizes = tuple(map(int, parts))
    if prod(sizes) > MAX_DEVICES:
        raise InputError(
            f"grid {grid!r}: it has {prod(sizes)} devices, and the limit is {MAX_DEVICES}"
        )
    return sizes


def parse_named_grid(text: str) -> dict[str, int]:
    """Parse `text`, such as `dp=2,tp=2`, into a mapping from axis names to sizes."""
    pairs = [[word.strip() for word in part.split("=")] for part in text.split(",")]
    if not all(
        len(pair) == 2 and pair[0] and re.fullmatch("[0-9]{1,18}", pair[1]) for pair in pairs
    ):
        raise InputError(f"grid {text!r}: expected names and sizes, such as dp=2,tp=2")
    if len(axes := {name: int(size) for name, size in pairs}) < len(pairs):
        raise InputError(f"grid {text!r}: two axes have the same name")
    return dict(Plan(axes, source=f"grid {text!r}").grid)


def set_grid_shape(module: ModuleOp, sizes: Sequence[int]) -> None:
    """Set the shape of each grid in `module` whose static sizes match `sizes`."""
    adopt_stock_ops(module)
    grids = [op for op in module.ops if isinstance(op, GridOp)]
    compatible = [
        op
        for op in grids
        if len(op.grid.shape) == len(sizes)
        and all(
            declared == provided or not are_static(declared)
            for declared, provided in zip(op.grid.shape, sizes)
        )
    ]
    if not compatible:
        description = (
            f"{describe_op(grids[0])} @{grids[0].grid.name}"
            if grids
            else "a program with no shard.grid"
        )
        raise InputError(f"grid {'x'.join(map(str, sizes))} does not match {description}")
    for op in compatible:
        op.properties["shape"] = GridOp(op.grid.name, sizes).shape
