"""Match the floating-point sums and products in a body, and widen their accumulators."""

from typing import NamedTuple

from xdsl_shard.codegen.body import ScalarBody
from xdsl_shard.codegen.memory import NARROW_FLOATS

ACCUMULATING_INSTRUCTIONS = {
    "arith.addf": ("arith.addf", (0, 1)),
    "arith.subf": ("arith.addf", (0,)),
    "math.fma": ("arith.addf", (2,)),
    "arith.mulf": ("arith.mulf", (0, 1)),
}
"""The op that combines partial results, and the operand indices valid for an accumulator."""


class AccumulatorChain(NamedTuple):
    combiner: str
    instruction_indices: frozenset[int]
    """The instructions whose value is the accumulator, from its read to its result."""
    is_scan: bool
    """True if another output receives the running value."""


def match_accumulation(
    body: ScalarBody, read_index: int, output_index: int
) -> AccumulatorChain | None:
    """Return None unless the body only adds terms to the output, or only multiplies it."""
    chain, combiners = {read_index}, set[str]()
    for instruction_index, instruction in enumerate(body.instructions):
        indices = [index for index, operand in enumerate(instruction.operands) if operand in chain]
        if not indices:
            continue
        combiner, valid_indices = ACCUMULATING_INSTRUCTIONS.get(instruction.name, ("", ()))
        if len(indices) == 1 and indices[0] in valid_indices:
            combiners.add(combiner)
        elif instruction.name != "arith.select" or indices != [1, 2]:
            return None
        chain.add(instruction_index)
    if len(combiners) != 1 or body.results[output_index] not in chain:
        return None
    is_scan = sum(result in chain for result in body.results) > 1
    return AccumulatorChain(combiners.pop(), frozenset(chain), is_scan)


def widen_accumulator(body: ScalarBody, read_index: int, output_index: int) -> ScalarBody:
    """Accumulate f16 and bf16 in `float`, and a scan, which is sequential, in `double`."""
    if (accumulation := match_accumulation(body, read_index, output_index)) is None:
        return body
    widened_indices = set(accumulation.instruction_indices)
    if body.instructions[read_index].element_type in NARROW_FLOATS:
        # As in a matmul, a product that is only a term of the sum is not rounded.
        widened_indices.update(
            term
            for instruction_index in accumulation.instruction_indices
            if body.instructions[instruction_index].name in ("arith.addf", "arith.subf")
            for term in body.instructions[instruction_index].operands
            if body.instructions[term].name == "arith.mulf" and body.count_uses(term) == 1
        )
    elif not accumulation.is_scan:
        return body
    element_type = "double" if accumulation.is_scan else "float"
    instructions = (
        instruction._replace(element_type=element_type)
        if instruction_index in widened_indices
        else instruction
        for instruction_index, instruction in enumerate(body.instructions)
    )
    return ScalarBody(tuple(instructions), body.results)
