"""Deriving affine accesses from indexing maps and from index arithmetic in linalg bodies."""

from collections import Counter
from collections.abc import Sequence

from xdsl.dialects import arith, linalg
from xdsl.dialects.builtin import IndexType, i64
from xdsl.ir import Operation, SSAValue
from xdsl.ir.affine import (
    AffineBinaryOpExpr,
    AffineBinaryOpKind,
    AffineConstantExpr,
    AffineDimExpr,
    AffineExpr,
)

from xdsl_shard.layout.integers import Integer, are_static
from xdsl_shard.layout.loop_nest import AffineIndex
from xdsl_shard.rules.global_sizes import GlobalSizes

_Kind = AffineBinaryOpKind
_KINDS_BY_OP_NAME = {
    "arith.addi": _Kind.Add,
    "arith.muli": _Kind.Mul,
    "arith.floordivsi": _Kind.FloorDiv,
}


def _combine_affine(
    kind: AffineBinaryOpKind, a: AffineIndex | None, b: AffineIndex | None
) -> AffineIndex | None:
    """Return the binary operation `kind` of `a` and `b`, or None if it is not an `AffineIndex`."""
    if a is None or b is None:
        return None
    if kind is _Kind.Mul and not a.terms:
        a, b = b, a
    if kind is _Kind.Add and a.divisor == 1:
        a, b = b, a
    if kind is _Kind.Add and b.divisor == 1:
        terms = Counter(dict(a.terms))
        terms.update({loop: coefficient * a.divisor for loop, coefficient in b.terms})
        nonzero_terms = tuple(sorted(term for term in terms.items() if term[1]))
        return AffineIndex(nonzero_terms, a.offset + b.offset * a.divisor, a.divisor)
    if kind is _Kind.Add or b.terms or b.divisor != 1 or not are_static(k := b.offset):
        return None
    if kind is _Kind.Mul and a.divisor == 1:
        return AffineIndex(tuple((loop, c * k) for loop, c in a.terms if k), a.offset * k)
    if kind in (_Kind.FloorDiv, _Kind.CeilDiv) and k > 0:
        rounding = (k - 1) * a.divisor if kind is _Kind.CeilDiv else 0
        return AffineIndex(a.terms, a.offset + rounding, a.divisor * k)
    return None


def match_affine_expr(expr: AffineExpr) -> AffineIndex | None:
    match expr:
        case AffineDimExpr(position=loop):
            return AffineIndex(((loop, 1),))
        case AffineConstantExpr(value=value):
            return AffineIndex((), value)
        case AffineBinaryOpExpr(kind=kind, lhs=lhs, rhs=rhs):
            return _combine_affine(kind, match_affine_expr(lhs), match_affine_expr(rhs))
        case _:
            return None


def match_affine_value(
    value: SSAValue, op: Operation, sizes: GlobalSizes, depth: int = 12
) -> AffineIndex | None:
    """Return `value`, an integer in the body of `op`, as a function of its loops, or None."""
    owner = value.owner
    if value.type not in (IndexType(), i64) or not depth:
        return None  # Narrower arithmetic could wrap around.
    if isinstance(owner, arith.ConstantOp) or not op.is_ancestor(owner):
        return AffineIndex((), sizes.resolve_integer(value))
    if isinstance(owner, linalg.ops.IndexOp):
        return AffineIndex(((owner.dim.value.data, 1),))
    if not isinstance(owner, Operation) or owner.dialect_name() != "arith":
        return None
    first, *others = (match_affine_value(x, op, sizes, depth - 1) for x in owner.operands)
    if isinstance(owner, arith.IndexCastOp):
        return first
    if isinstance(owner, arith.SubiOp):
        return _combine_affine(
            _Kind.Add, first, _combine_affine(_Kind.Mul, others[0], AffineIndex((), -1))
        )
    return (
        _combine_affine(_KINDS_BY_OP_NAME[owner.name], first, others[0])
        if owner.name in _KINDS_BY_OP_NAME
        else None
    )


def evaluate_affine_expr(expr: AffineExpr, loop_indices: Sequence[Integer]) -> Integer:
    if not isinstance(expr, AffineBinaryOpExpr):
        return expr.eval(loop_indices, ())
    a = evaluate_affine_expr(expr.lhs, loop_indices)
    b = evaluate_affine_expr(expr.rhs, loop_indices)
    match expr.kind:
        case _Kind.Add:
            return a + b
        case _Kind.Mul:
            return a * b
        case _Kind.FloorDiv:
            return a // b
        case _Kind.CeilDiv:
            return -(-a // b)
        case _Kind.Mod:
            return a - a // b * b
