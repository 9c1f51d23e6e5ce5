"""
Static and symbolic integers.

The layout algebra is written once, over `Integer`. With ints it computes the result for one device,
with arrays for all devices at once, and with an `Expression` it builds a symbolic expression that a
pass lowers to ops.
"""

import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

type Integer = Any
"""An `int`, a NumPy integer array or an `Expression`. No static type expresses mixing them."""

type Operator = Literal["symbol", "add", "sub", "mul", "div", "mod", "min", "max", "pick"]


@dataclass(frozen=True)
class Expression:
    """A symbolic expression over run-time values, compared structurally. `div` rounds down."""

    operator: Operator
    operands: tuple[Any, ...]

    __array_ufunc__ = None  # NumPy's scalars defer to the reflected operators below.

    @cached_property
    def _hash(self) -> int:
        return hash((self.operator, self.operands))

    def __hash__(self) -> int:
        return self._hash

    def __add__(self, other: Integer) -> Integer:
        return self if other == 0 else Expression("add", (self, other))

    def __sub__(self, other: Integer) -> Integer:
        if self.operator == "add" and self.operands[0] == other:
            return self.operands[1]
        if self == other:
            return 0
        return self if other == 0 else Expression("sub", (self, other))

    def __rsub__(self, other: Integer) -> Integer:
        return Expression("sub", (other, self))

    def __neg__(self) -> Integer:
        return 0 - self

    def __mul__(self, other: Integer) -> Integer:
        if other == 0:
            return 0
        return self if other == 1 else Expression("mul", (self, other))

    def __floordiv__(self, other: Integer) -> Integer:
        return self if other == 1 else Expression("div", (self, other))

    def __rfloordiv__(self, other: Integer) -> Integer:
        return Expression("div", (other, self))

    def __mod__(self, other: Integer) -> Integer:
        return 0 if other == 1 else Expression("mod", (self, other))

    def __rmod__(self, other: Integer) -> Integer:
        return Expression("mod", (other, self))

    __radd__ = __add__
    __rmul__ = __mul__


def make_symbol(key: Hashable) -> Expression:
    """Return an expression for the run-time value `key`. Passes use an SSA value as `key`."""
    return Expression("symbol", (key,))


def are_static(*values: Integer) -> bool:
    return not any(isinstance(value, Expression) for value in values)


def minimum(a: Integer, b: Integer) -> Integer:
    if isinstance(a, int) and isinstance(b, int):
        return min(a, b)
    if are_static(a, b):
        return np.minimum(a, b)
    return a if a == b else Expression("min", (a, b))


def maximum(a: Integer, b: Integer) -> Integer:
    if isinstance(a, int) and isinstance(b, int):
        return max(a, b)
    if are_static(a, b):
        return np.maximum(a, b)
    return a if a == b else Expression("max", (a, b))


def clamp(value: Integer, low: Integer, high: Integer) -> Integer:
    return minimum(maximum(value, low), high)


def select_entry(table: Sequence[Integer], index: Integer) -> Integer:
    """Return `table[index]`, where `index` may be an int, an array or an `Expression`."""
    if isinstance(index, np.ndarray):
        return np.asarray(table)[index]
    if are_static(index):
        return table[index]
    return table[0] if len(set(table)) == 1 else Expression("pick", (index, *table))


_OPERATORS: dict[str, Callable[..., Integer]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.floordiv,
    "mod": operator.mod,
    "min": minimum,
    "max": maximum,
    "pick": lambda index, *table: select_entry(table, index),
}


def substitute_symbols(value: Integer, lookup: Callable[[Any], Integer]) -> Integer:
    """Return `value` with each symbol replaced by `lookup(key)`."""
    if not isinstance(value, Expression):
        return value
    if value.operator == "symbol":
        return lookup(value.operands[0])
    return _OPERATORS[value.operator](*(substitute_symbols(x, lookup) for x in value.operands))


def iter_symbol_keys(value: Integer) -> Iterator[Hashable]:
    if not isinstance(value, Expression):
        return
    if value.operator == "symbol":
        yield value.operands[0]
        return
    for operand in value.operands:
        yield from iter_symbol_keys(operand)
