"""Optimization passes on the per-device program. They introduce only upstream ops."""

from collections.abc import Collection
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from xdsl_shard.errors import InputError, format_suggestion
from xdsl_shard.transforms.optimize.combine_all_reduces import CombineAllReducesPass
from xdsl_shard.transforms.optimize.common_subexpressions import CommonSubexpressionsPass
from xdsl_shard.transforms.optimize.dead_code import DeadCodePass
from xdsl_shard.transforms.optimize.elementwise import ElementwiseToLinalgPass
from xdsl_shard.transforms.optimize.fuse import FusePass
from xdsl_shard.transforms.optimize.in_place_halos import HalosInPlacePass
from xdsl_shard.transforms.optimize.inline import InlinePass
from xdsl_shard.transforms.optimize.loop_invariant_code_motion import HoistPass

PIPELINE: tuple[type[ModulePass], ...] = (
    InlinePass,
    ElementwiseToLinalgPass,
    HoistPass,
    CommonSubexpressionsPass,
    DeadCodePass,
    FusePass,
    HalosInPlacePass,
    CombineAllReducesPass,
    DeadCodePass,
)

PASS_NAMES = tuple(dict.fromkeys(pass_type.name for pass_type in PIPELINE))


def optimize(module: ModuleOp, disabled: Collection[str] = ()) -> None:
    """Run `PIPELINE` on `module` in place, skipping the passes named in `disabled`."""
    for name in disabled:
        if name not in PASS_NAMES:
            raise InputError(f"{name}: no such optimization{format_suggestion(name, PASS_NAMES)}")
    context = Context()
    for pass_type in PIPELINE:
        if pass_type.name not in disabled:
            pass_type().apply(context, module)


@dataclass(frozen=True)
class OptimizePass(ModulePass):
    """Runs all optimization passes except those named in `disable`."""

    name = "shard-optimize"

    disable: tuple[str, ...] = ()

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        optimize(op, self.disable)
