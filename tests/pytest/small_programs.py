"""Programs small enough for an exhaustive search over plans, and that search."""

from itertools import permutations, product

import xdsl_shard
from xdsl_shard import Plan
from xdsl_shard.dialects.element_types import get_static_shape


def format_matrix_type(rows, columns):
    return f"tensor<{rows}x{columns}xf32>"


def build_two_matmul_source(tokens, width, hidden):
    x, w1 = format_matrix_type(tokens, width), format_matrix_type(width, hidden)
    h, w2 = format_matrix_type(tokens, hidden), format_matrix_type(hidden, width)
    return f"""func.func @main(%x: {x}, %up: {w1}, %down: {w2}) -> {x} {{
      %zero_h = arith.constant dense<0.0> : {h}
      %zero_y = arith.constant dense<0.0> : {x}
      %h = linalg.matmul ins(%x, %up : {x}, {w1}) outs(%zero_h : {h}) -> {h}
      %y = linalg.matmul ins(%h, %down : {h}, {w2}) outs(%zero_y : {x}) -> {x}
      return %y : {x}
    }}"""


def build_gram_matrix_source(rows, columns):
    x = format_matrix_type(rows, columns)
    t = format_matrix_type(columns, rows)
    y = format_matrix_type(columns, columns)
    return f"""func.func @main(%x: {x}) -> {y} {{
      %empty = tensor.empty() : {t}
      %zero = arith.constant dense<0.0> : {y}
      %h = linalg.transpose ins(%x : {x}) outs(%empty : {t}) permutation = [1, 0]
      %y = linalg.matmul ins(%h, %x : {t}, {x}) outs(%zero : {y}) -> {y}
      return %y : {y}
    }}"""


def build_two_softmax_source(rows, columns):
    x = format_matrix_type(rows, columns)
    return f"""func.func @main(%x: {x}) -> {x} {{
      %empty = tensor.empty() : {x}
      %h = linalg.softmax dimension(1) ins(%x : {x}) outs(%empty : {x}) -> {x}
      %y = linalg.softmax dimension(0) ins(%h : {x}) outs(%empty : {x}) -> {x}
      return %y : {x}
    }}"""


def enumerate_splits(rank, axes):
    """Return every assignment of each grid axis to at most one dimension, in every axis order."""
    splits = {
        tuple(tuple(a for a, d in zip(order, dims) if d == dim) for dim in range(rank))
        for order in permutations(axes)
        for dims in product(range(rank + 1), repeat=len(axes))
    }
    return sorted(splits)


def enumerate_plan_costs(module, grid, inner=("h",)):
    """Yield (seconds, peak bytes) for every split of the arguments, `inner` values and result."""
    function = xdsl_shard.entry_function(module)
    choices = [enumerate_splits(len(get_static_shape(x.type)), grid) for x in function.args]
    choices += [enumerate_splits(2, grid)] * (len(inner) + 1)
    for *splits, result in product(*choices):
        arguments = {x.name_hint: split for x, split in zip(function.args, splits)}
        values = dict(zip(inner, splits[len(arguments) :]))
        plan = Plan(grid, arguments, {"result0": result}, values=values)
        cost = xdsl_shard.compile(module, plan).cost()
        yield cost.seconds, max(cost.peak_bytes)
