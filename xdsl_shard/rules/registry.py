"""Rule lookup: in a registry for built-in ops, and through a trait for user-defined ops."""

from collections.abc import Callable
from dataclasses import dataclass

from xdsl.ir import Operation
from xdsl.traits import OpTrait

from xdsl_shard.analysis.captures import get_captured_uses
from xdsl_shard.dialects.locations import describe_op
from xdsl_shard.errors import InputError
from xdsl_shard.layout.integers import Integer, are_static
from xdsl_shard.layout.loop_nest import LoopNest
from xdsl_shard.rules.combiners import Combiner
from xdsl_shard.rules.global_sizes import GlobalSizes
from xdsl_shard.rules.rule import Rule, TensorUse, get_tensor_uses, is_tensor

type RuleFactory[Op: Operation] = Callable[[Op, GlobalSizes], Rule | None]

RULE_FACTORIES: dict[type[Operation] | str, RuleFactory] = {}
"""Keyed by op class, base class, op name or dialect name."""


def register_rule[Op: Operation](
    *keys: type[Operation] | str,
) -> Callable[[RuleFactory[Op]], RuleFactory[Op]]:
    def register(factory: RuleFactory[Op]) -> RuleFactory[Op]:
        RULE_FACTORIES.update(dict.fromkeys(keys, factory))
        return factory

    return register


@dataclass(frozen=True)
class ShardingRule(OpTrait):
    """
    A trait that makes an op of any dialect partitionable. Override `rule` for other accesses.

    `equation` has a letter for each dimension of each tensor operand and result, as in `"ij,j->i"`.
    A letter that a result lacks is reduced, and is split only if there is a `combiner`.
    """

    equation: str = ""
    whole: str = ""
    """The letters whose dimensions must not be split."""
    combiner: Combiner | None = None

    def rule(self, op: Operation, sizes: GlobalSizes) -> Rule | None:
        operands = get_tensor_uses(op)
        values = [operand.value for operand in operands]
        results = [result for result in op.results if is_tensor(result)]
        lhs, _, rhs = self.equation.replace(" ", "").partition("->")
        operand_subscripts = lhs.split(",") if values else []
        result_subscripts = rhs.split(",") if results else []
        ranks = [len(sizes.refine_shape(value, ())) for value in (*values, *results)]
        if (
            len(operand_subscripts) != len(values)
            or [len(subscript) for subscript in operand_subscripts + result_subscripts] != ranks
        ):
            raise InputError(
                f"{describe_op(op)}: rule '{self.equation}' does not match the tensor ranks {ranks}"
            )
        extents: dict[str, Integer] = {}
        shapes = [sizes.get_shape(v) for v in values] + [sizes.refine_shape(r, ()) for r in results]
        for letter, size in zip(
            "".join(operand_subscripts + result_subscripts), (n for shape in shapes for n in shape)
        ):
            first_size = extents.setdefault(letter, size)
            if are_static(first_size, size) and first_size != size:
                raise InputError(
                    f"{describe_op(op)}: dimension '{letter}' has conflicting sizes {first_size} "
                    f"and {size}"
                )
        letters, loop_sizes = list(extents), tuple(extents.values())
        reduced = [
            x
            for x in letters
            if not result_subscripts or any(x not in subscript for subscript in result_subscripts)
        ]
        repeated = [
            x for subscript in result_subscripts for x in subscript if subscript.count(x) > 1
        ]
        unread = [x for x in letters if x not in lhs]
        pinned = (*self.whole, *repeated, *unread, *(() if self.combiner else reduced))
        nest = LoopNest(
            loop_sizes,
            tuple(
                sizes.build_access(v, [*map(letters.index, t)])
                for v, t in zip(values, operand_subscripts)
            ),
            tuple(
                sizes.build_result_access(r, [*map(letters.index, t)], loop_sizes)
                for r, t in zip(results, result_subscripts)
            ),
            frozenset(loop for loop, letter in enumerate(letters) if letter in pinned),
        )
        return Rule(nest, operands, combiners=(self.combiner,) * len(results))


def find_rule_factory(op_type: type[Operation]) -> RuleFactory | None:
    keys = (*op_type.__mro__, op_type.name, op_type.name.partition(".")[0])
    return next((RULE_FACTORIES[key] for key in keys if key in RULE_FACTORIES), None)


def find_rule(op: Operation, sizes: GlobalSizes) -> Rule | None:
    if (trait := op.get_trait(ShardingRule)) is not None:
        return trait.rule(op, sizes)
    factory = find_rule_factory(type(op))
    return None if factory is None else factory(op, sizes)


def get_captured_tensor_uses(op: Operation) -> list[TensorUse]:
    """Return the uses in the regions of `op` of tensors defined outside it."""
    operands = (TensorUse(use.operation, use.index) for use in get_captured_uses(op))
    return [operand for operand in operands if is_tensor(operand.value)]


def build_replicated_rule(op: Operation, sizes: GlobalSizes) -> Rule:
    """Return the fallback rule, valid for any op: every device runs it on replicated operands."""
    operands = (*get_tensor_uses(op), *get_captured_tensor_uses(op))
    values = [operand.value for operand in operands]
    results = [result for result in op.results if is_tensor(result)]
    accesses = [sizes.build_access(v, [None] * len(sizes.get_shape(v))) for v in values + results]
    return Rule(
        LoopNest((), tuple(accesses[: len(values)]), tuple(accesses[len(values) :])), operands
    )
