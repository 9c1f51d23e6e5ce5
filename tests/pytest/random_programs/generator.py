"""Generates random programs with their grids, annotations and plans from a `random.Random`."""

import re
from dataclasses import dataclass, field, replace
from math import prod

import numpy as np
from random_programs import (
    arithmetic,
    control,
    indexing,
    movement,
    products,
    reductions,
    scalar_ops,
    tosa_ops,
)
from random_programs.builder import (
    NON_ARITH_TYPES,
    ProgramArgument,
    ProgramBuilder,
    TensorValue,
    UnsupportedOperand,
    join_commas,
)

from xdsl_shard import Plan
from xdsl_shard.layout import REPLICATED, Span

_NON_ARITH_FAMILIES = {
    movement.generate_transpose: 2,
    movement.generate_broadcast: 2,
    movement.generate_collapse_shape: 2,
    movement.generate_expand_shape: 2,
    movement.generate_reshape: 2,
    movement.generate_extract_slice: 4,
    movement.generate_insert_slice: 3,
    movement.generate_pad: 3,
    movement.generate_concat: 3,
    movement.generate_roll: 1,
    movement.generate_element_access: 2,
    movement.generate_op_without_rule: 1,
    indexing.generate_gather: 3,
    indexing.generate_affine_write: 1,
    control.generate_for_loop: 2,
    control.generate_resizing_loop: 1,
    indexing.generate_guarded_read: 2,
    control.generate_while_loop: 1,
    control.generate_branch: 1,
    control.generate_cond_if_with_inputs: 1,
    control.generate_call: 2,
    control.generate_execute_region: 1,
    scalar_ops.generate_scalar_op: 10,
}
FAMILIES = _NON_ARITH_FAMILIES | {
    arithmetic.generate_binary_op: 4,
    arithmetic.generate_unary_op: 3,
    arithmetic.generate_select: 1,
    arithmetic.generate_scalar_capture: 1,
    arithmetic.generate_index_dependent_op: 2,
    reductions.generate_reduction: 6,
    reductions.generate_long_sum: 4,
    reductions.generate_two_output_reduction: 1,
    reductions.generate_arg_reduction: 3,
    indexing.generate_affine_read: 7,
    products.generate_named_contraction: 4,
    products.generate_contract_op: 2,
    products.generate_convolution_or_pooling: 6,
    products.generate_sum_of_contractions: 3,
    reductions.generate_softmax: 2,
    reductions.generate_scan: 1,
    reductions.generate_sort_or_topk: 2,
    reductions.generate_combinable_reductions: 3,
    reductions.generate_mixed_output_generic: 3,
    reductions.generate_overlapping_writes: 2,
    indexing.generate_loop_in_body: 1,
    reductions.generate_fused_attention: 3,
    scalar_ops.generate_named_elementwise: 3,
    scalar_ops.generate_conversion: 2,
    scalar_ops.generate_truncf_with_rounding_mode: 1,
    tosa_ops.generate_dynamic_broadcast: 1,
    tosa_ops.generate_extreme_value_comparison: 1,
    scalar_ops.generate_fill_rng: 1,
    control.generate_unreachable_trap: 2,
    tosa_ops.generate_basic_tosa_op: 3,
    tosa_ops.generate_tosa_case_call: 6,
    movement.generate_collapsed_batch_matmul: 3,
    movement.generate_stencil: 4,
}
"""The sampling weight of each op family."""

GRIDS = [(2,), (2,), (3,), (3,), (4,), (5,), (1,), (2, 2), (2, 2), (2, 2), (2, 3), (3, 2), (1, 3)]
GRIDS += [(2, 1), (4, 1), (2, 1, 2), (2, 2, 2), (1, 2, 3)]
MAX_STEPS = 6
TRAVERSALS = ("backward-forward",) * 3 + ("forward-backward", "forward", "backward")


@dataclass
class RandomCase:
    text: str
    grid: tuple[int, ...]
    arguments: list[ProgramArgument]
    results: list[TensorValue]
    declared_spans: list[tuple[Span, ...] | None]
    """For each result, the spans that an annotation or the plan declares, if any."""
    plan: Plan | None = None
    traversal: str = TRAVERSALS[0]
    data_seed: int = 0
    families: list[str] = field(default_factory=list)

    def generate_inputs(self, call):
        random = np.random.default_rng([self.data_seed, call])
        return [argument.draw(random) for argument in self.arguments]


class ProgramGenerator(ProgramBuilder):
    def __init__(self, random, max_steps=MAX_STEPS):
        super().__init__(random)
        self.max_steps, self.grid = max_steps, self.choose(*GRIDS)
        self.is_grid_static = not self.draw_bool(0.12)
        if self.draw_bool(0.25):
            self.dynamic_sizes = {size for size in range(40) if self.draw_bool(0.4)}
        self.annotation_probability = self.choose(0, 0.1, 0.1, 0.3, 0.7)
        self.irregular_probability = self.choose(0, 0, 0.3, 0.7)
        """The probability that a sharding has explicit offsets or halos."""
        self.argument_splits = {} if self.draw_bool(0.2) else None
        self.on_argument = self.shard_argument
        self.declared_spans, self.families, self.top_level_results = {}, [], []

    def choose_split_axes(self, rank):
        axes = [[] for _ in range(rank)]
        for axis in self.shuffle(range(len(self.grid))):
            if rank and self.draw_bool(0.8):
                self.choose(*axes).append(axis)
        return axes

    def make_annotator(self, shape, for_users=True):
        """Return a function that annotates any tensor of `shape` with the same random sharding."""
        spans = [Span(tuple(axes)) for axes in self.choose_split_axes(len(shape))]
        split, clause = [dim for dim, span in enumerate(spans) if span.axes], ""
        if split and self.draw_bool(self.irregular_probability):
            has_halos, entries = not self.is_grid_static or self.draw_bool(0.5), []
            for dim in split:
                if has_halos:
                    entries += (halo := (self.choose(0, 1, 1, 2, 4), self.choose(0, 1, 1, 2)))
                    spans[dim] = replace(spans[dim], halo=halo)
                else:
                    shard_count = prod(self.grid[axis] for axis in spans[dim].axes)
                    inner_offsets = sorted(
                        self.draw_int(0, shape[dim]) for _ in range(shard_count - 1)
                    )
                    entries += (offsets := [0, *inner_offsets, shape[dim]])
                    spans[dim] = Span.from_offsets(spans[dim].axes, offsets)
            if self.draw_bool(0.25):
                entry_index = self.draw_int(0, len(entries) - 1)
                entries[entry_index] = self.add_scalar_argument(
                    "i64", lambda _, n=entries[entry_index]: np.int64(n)
                )
            clause = f"{'halo_sizes' if has_halos else 'sharded_dims_offsets'} = [{join_commas(entries)}] "
        axes = [list(span.axes) for span in spans] or [[]]

        def annotate(x):
            sharding = self.emit(
                f"shard.sharding @grid split_axes = {axes} {clause}: !shard.sharding"
            )
            flag = "annotate_for_users " if for_users else ""
            result = self.emit_tensor(x, f"shard.shard {x.name} to {sharding} {flag}:")
            self.declared_spans[result.name] = tuple(spans)
            return result

        return annotate

    def maybe_annotate(self, x, for_users):
        return (
            self.make_annotator(x.shape, for_users)(x)
            if self.draw_bool(self.annotation_probability)
            else x
        )

    def choose_plan_split(self, x):
        return [[f"axis{axis}" for axis in axes] for axes in self.choose_split_axes(x.rank)]

    def shard_argument(self, argument):
        if len(self.arguments) > 1 and self.draw_bool(0.4):
            return argument
        if self.argument_splits is None:
            return self.make_annotator(argument.shape, self.draw_bool(0.1))(argument)
        self.argument_splits[f"arg{len(self.arguments) - 1}"] = self.choose_plan_split(argument)
        return argument

    def apply_families(self, x, step_count):
        """Apply `step_count` random families, usually chained. Return the last result."""
        while step_count:
            operand = self.choose(*self.values) if self.draw_bool(0.25) else x
            weights = _NON_ARITH_FAMILIES if operand.element in NON_ARITH_TYPES else FAMILIES
            family = self.choose(*(family for family, n in weights.items() for _ in range(n)))
            try:
                with self.enter_block(lines := []):
                    results = family(self, self.maybe_annotate(operand, True))
                    # A family may return its operand, whose sharding a plan may already fix.
                    results = [self.maybe_annotate(item, item is operand) for item in results]
            except UnsupportedOperand:
                step_count -= self.draw_bool(0.05)
                continue
            self.lines += lines
            self.families.append(family.__name__)
            self.values += [result for result in results if not result.is_inexact]
            self.top_level_results += results * (self.depth == 0)
            x, step_count = self.values[-1], step_count - 1
        return x

    def generate_case(self):
        element = (
            self.choose(*NON_ARITH_TYPES)
            if self.draw_bool(0.07)
            else self.choose(*arithmetic.NUMERIC_TYPES)
        )
        rank = self.choose(1, 1, 2, 2, 2, 2, 3, 3, 4)
        shape = [self.draw_size() for _ in range(rank)]
        while prod(shape) > 1000:
            shape[shape.index(max(shape))] //= 2
        self.values.append(first := self.add_argument(shape, element))
        self.apply_families(
            first, self.choose(*(n for n in (1, 2, 2, 3, 3, 4, 6) if n <= self.max_steps))
        )
        text = "\n".join(self.lines)
        unused = [x for x in self.top_level_results if len(re.findall(rf"{x.name}\b", text)) == 1]
        results = unused + [x for x in (first, *self.top_level_results) if self.draw_bool(0.1)] or [
            first
        ]
        results = [self.make_annotator(x.shape)(x) if self.draw_bool(0.3) else x for x in results]
        declared_spans, plan = [self.declared_spans.get(x.name) for x in results], None
        if self.argument_splits is not None:
            result_splits = {}
            for result_index, x in enumerate(results):
                if self.draw_bool(0.3):
                    result_splits[f"result{result_index}"] = split = self.choose_plan_split(x)
                    axes = [tuple(int(name[4:]) for name in names) for names in split]
                    declared_spans[result_index] = tuple(
                        Span(item) if item else REPLICATED for item in axes
                    )
            grid = {f"axis{axis}": size for axis, size in enumerate(self.grid)}
            plan = Plan(grid, self.argument_splits, result_splits)
        sizes = [n if self.is_grid_static or self.draw_bool(0.3) else "?" for n in self.grid]
        parameters = join_commas(f"{argument.name}: {argument.type}" for argument in self.arguments)
        lines = [
            f"shard.grid @grid(shape = {'x'.join(map(str, sizes))})",
            *self.functions,
            f"func.func @main({parameters}) -> ({join_commas(map(self.format_type, results))}) {{",
            *self.prologue,
            *self.lines,
            f"func.return {self.format_operands(*results)}\n}}\n",
        ]
        options = plan, self.choose(*TRAVERSALS), self.draw_int(0, 2**16), self.families
        return RandomCase(
            "\n".join(lines), self.grid, self.arguments, results, declared_spans, *options
        )
