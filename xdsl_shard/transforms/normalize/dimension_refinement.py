"""
Folding reshapes into the ops between them.

Attention collapses 4x8 batches and heads to 32, multiplies, and expands again. A split over heads
is strided in those 32, which no sharding can express. Dimensions that share a loop form an
equivalence class. If a class is both the result of a collapse and the source of an expand, its ops
get a loop for each common factor, and the reshapes cancel.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from xdsl.dialects import arith, linalg, tensor
from xdsl.dialects.builtin import AffineMapAttr, ModuleOp
from xdsl.dialects.linalg.abstract_ops import LinalgStructuredOperation
from xdsl.ir import Operation, SSAValue
from xdsl.ir.affine import AffineDimExpr, AffineMap
from xdsl.rewriter import InsertPoint, Rewriter

from xdsl_shard.dialects.element_types import get_static_shape
from xdsl_shard.dialects.op_traits import Elementwise
from xdsl_shard.dialects.shard import ShardingOp, ShardOp
from xdsl_shard.dialects.structured import build_reshape_ops, can_reshape
from xdsl_shard.rules.builder import build_tensor_type
from xdsl_shard.rules.generators import get_splat_constant
from xdsl_shard.rules.reshapes import get_reassociation_groups
from xdsl_shard.rules.rule import is_tensor
from xdsl_shard.transforms.normalize.reshapes import RESHAPES, copy_location

_FactorStrides = frozenset[int]
"""A factorization of a dimension: the stride of each factor except the innermost."""


@dataclass
class _DimEquivalenceClasses:
    """Union-find over dimensions, `(value, dim)`, and loops, `(op, loop)`."""

    parent: dict[Hashable, Hashable] = field(default_factory=dict)
    collapsed: list[tuple[Hashable, _FactorStrides]] = field(default_factory=list)
    expanded: list[tuple[Hashable, _FactorStrides]] = field(default_factory=list)
    annotated: list[Hashable] = field(default_factory=list)

    def find_root(self, member: Hashable) -> Hashable:
        while (parent := self.parent.get(member, member)) != member:
            self.parent[member] = self.parent.get(parent, parent)
            member = parent
        return member

    def merge_classes(self, a: Hashable, b: Hashable) -> None:
        self.parent[self.find_root(a)] = self.find_root(b)

    def add_reshape(self, op: tensor.CollapseShapeOp | tensor.ExpandShapeOp) -> None:
        is_collapse = isinstance(op, tensor.CollapseShapeOp)
        expanded, collapsed = (op.src, op.result) if is_collapse else (op.result, op.src)
        shape = get_static_shape(expanded.type)
        for dim, group in enumerate(get_reassociation_groups(op)):
            outer_dim, *inner_dims = [d for d in group if shape[d] != 1] or group[:1]
            if not inner_dims:
                self.merge_classes((collapsed, dim), (expanded, outer_dim))
                continue
            static_sizes = [shape[d] or 0 for d in reversed(inner_dims)]
            strides = frozenset(accumulate(static_sizes, lambda a, b: a * b)) - {0}
            (self.collapsed if is_collapse else self.expanded).append(((collapsed, dim), strides))

    def add_annotation(self, op: ShardOp) -> None:
        sharding = op.sharding.owner
        split = sharding.axes_by_dim if isinstance(sharding, ShardingOp) else ()
        dims = [dim for dim, axes in enumerate(split) if axes]
        self.annotated += [(value, dim) for value in (op.src, op.result) for dim in dims]

    def add_loops(self, op: Operation, maps: Sequence[AffineMap]) -> None:
        exprs = [expr for indexing_map in maps for expr in indexing_map.results]
        fixed_loops = {x.dim.value.data for x in op.walk() if isinstance(x, linalg.ops.IndexOp)}
        fixed_loops = fixed_loops.union(
            *(e.used_dims() for e in exprs if not isinstance(e, AffineDimExpr))
        )
        values = (*op.operands, *op.results)
        for value_index, (value, indexing_map) in enumerate(zip(values, maps)):
            if value_index >= len(op.operands) or not _is_rematerializable(value):
                for dim, expr in enumerate(indexing_map.results):
                    if isinstance(expr, AffineDimExpr) and expr.position not in fixed_loops:
                        self.merge_classes((op, expr.position), (value, dim))

    def compute_common_strides(self) -> dict[Hashable, _FactorStrides]:
        strides_by_root: defaultdict[Hashable, list[_FactorStrides]] = defaultdict(list)
        for member, strides in self.collapsed + self.expanded:
            strides_by_root[self.find_root(member)].append(strides)
        refinable_roots = {self.find_root(m) for m, _ in self.collapsed} & {
            self.find_root(m) for m, _ in self.expanded
        }
        refinable_roots -= set(map(self.find_root, self.annotated))
        return {
            root: common
            for root in refinable_roots
            if (common := frozenset.intersection(*strides_by_root[root]))
        }


def _is_rematerializable(value: SSAValue) -> bool:
    """Return True for empty and splat tensors, which each user can recreate in any shape."""
    is_blank = isinstance(value.owner, tensor.EmptyOp) or get_splat_constant(value) is not None
    return is_blank and not isinstance(value.owner, ShardOp)


def _get_indexing_maps(op: Operation) -> list[AffineMap] | None:
    """Return the map of each operand and then each result, or None if `op` is not a loop nest."""
    if not op.results or not is_tensor(op.results[0]):
        return None
    if isinstance(op, LinalgStructuredOperation):
        maps = [attribute.data for attribute in op.get_indexing_maps()]
        return maps + maps[len(op.inputs) :]
    if Elementwise.applies_to(op) and op.operands and all(map(is_tensor, op.operands)):
        identity = AffineMap.identity(len(get_static_shape(op.results[0].type)))
        return [identity] * (len(op.operands) + len(op.results))
    return None


def refine_dimensions(module: ModuleOp) -> bool:
    """
    Split loops into factors, leaving reshape pairs that cancel. Return True if `module` changed.
    """
    ops, classes = list(module.walk()), _DimEquivalenceClasses()
    for op in ops:
        if isinstance(op, RESHAPES):
            classes.add_reshape(op)
        elif isinstance(op, ShardOp):
            classes.add_annotation(op)
    if not (classes.collapsed and classes.expanded):
        return False
    nests = [
        (op, maps)
        for op in ops
        if (maps := _get_indexing_maps(op)) and not _is_rematerializable(op.results[0])
    ]
    for op, maps in nests:
        classes.add_loops(op, maps)
    common_strides, changed = classes.compute_common_strides(), False
    for op, maps in nests if common_strides else ():
        strides = [
            common_strides.get(classes.find_root((op, loop)), frozenset())
            for loop in range(maps[0].num_dims)
        ]
        shapes = [get_static_shape(x.type) for x in op.operands]
        if any(strides) and all(map(can_reshape, shapes, shapes)):
            _refine_op(op, maps, [sorted(loop_strides, reverse=True) for loop_strides in strides])
            changed = True
    return changed


def _refine_op(op: Operation, maps: Sequence[AffineMap], strides: Sequence[Sequence[int]]) -> None:
    """Replace `op` with one that has a loop for each factor that `strides` defines."""
    *first_loops, loop_count = accumulate((len(item) + 1 for item in strides), initial=0)
    new_ops: list[Operation] = []

    def refine_shape(value: SSAValue, indexing_map: AffineMap) -> list[int | None]:
        shape: list[int | None] = []
        for size, expr in zip(get_static_shape(value.type), indexing_map.results):
            dim_strides = strides[expr.position] if isinstance(expr, AffineDimExpr) else ()
            shape += [a and a // b for a, b in zip((size, *dim_strides), (*dim_strides, 1))]
        return shape

    def refine_map(indexing_map: AffineMap) -> AffineMapAttr:
        dims = [AffineDimExpr(first) for first in first_loops]
        results = [
            refined
            for expr in indexing_map.results
            for refined in (
                [
                    AffineDimExpr(first_loops[expr.position] + i)
                    for i in range(len(strides[expr.position]) + 1)
                ]
                if isinstance(expr, AffineDimExpr)
                else [expr.replace_dims_and_symbols(dims, ())]
            )
        ]
        return AffineMapAttr(AffineMap(loop_count, 0, tuple(results)))

    def reshape_value(value: SSAValue, shape: Sequence[int | None]) -> SSAValue:
        if not is_tensor(value) or tuple(shape) == get_static_shape(value.type):
            return value
        if None in shape or not _is_rematerializable(value):
            new_ops.extend(build_reshape_ops(value, shape))
            return new_ops[-1].results[0]
        new_ops.append(empty := tensor.EmptyOp((), build_tensor_type(value.type, shape)))
        if (scalar := get_splat_constant(value)) is not None:
            new_ops.append(fill := arith.ConstantOp(scalar))
            new_ops.append(linalg.ops.FillOp([fill.result], [empty.tensor], [empty.tensor.type]))
        return new_ops[-1].results[0]

    operands = [
        reshape_value(x, refine_shape(x, indexing_map))
        for x, indexing_map in zip(op.operands, maps)
    ]
    types = [
        build_tensor_type(x.type, refine_shape(x, m))
        for x, m in zip(op.results, maps[len(operands) :])
    ]
    if isinstance(op, LinalgStructuredOperation):
        iterator_types = [
            iterator_type
            for iterator_type, item in zip(op.get_iterator_types(), strides)
            for _ in range(len(item) + 1)
        ]
        refined = linalg.ops.GenericOp(
            operands[: len(op.inputs)],
            operands[len(op.inputs) :],
            op.body.clone(),
            [refine_map(indexing_map) for indexing_map in maps[: len(operands)]],
            iterator_types,
            types,
        )
        for index in [x for x in refined.walk() if isinstance(x, linalg.ops.IndexOp)]:
            Rewriter.replace_op(index, linalg.ops.IndexOp(first_loops[index.dim.value.data]))
    else:
        refined = op.create(operands=operands, result_types=types, properties=dict(op.properties))
    for item in (*new_ops, refined):
        item.location = op.location
    Rewriter.insert_op([*new_ops, refined], InsertPoint.before(op))
    new_ops.clear()
    results = [
        reshape_value(new, get_static_shape(old.type))
        for old, new in zip(op.results, refined.results)
    ]
    Rewriter.replace_op(op, copy_location(new_ops, op), results)
