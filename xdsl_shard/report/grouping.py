"""Grouping of strings that differ only in their numbers, such as the names of repeated layers."""

import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import groupby
from math import prod

_NUMBER_REGEX = re.compile(r"(0|[1-9][0-9]{0,17})")
"""Matches a leading zero as a separate number, so that `07` and `7` remain distinct."""

_MAX_RANGES = 4


def group_by[Item, Key: Hashable](
    items: Iterable[Item], key: Callable[[Item], Key]
) -> dict[Key, list[Item]]:
    """Group `items` by `key`, in order of first occurrence."""
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def strip_numbers(text: str) -> tuple[str, ...]:
    """Return the substrings of `text` between its numbers."""
    return tuple(_NUMBER_REGEX.split(text)[::2])


def format_ranges(numbers: Iterable[int]) -> str:
    """
    Format `numbers` as in `0..3,7`, eliding the middle if there are over `_MAX_RANGES` ranges.
    """
    runs: list[str] = []
    for _, pairs in groupby(enumerate(sorted(set(numbers))), lambda pair: pair[1] - pair[0]):
        run = [str(number) for _, number in pairs]
        runs += run if len(run) < 3 else [f"{run[0]}..{run[-1]}"]
    return ",".join(runs if len(runs) <= _MAX_RANGES else [*runs[:2], "…", runs[-1]])


def _collect_token_variants(texts: Iterable[str]) -> list[list[str]]:
    """Return the distinct values of each token of `texts`, which differ only in numbers."""
    return [list(dict.fromkeys(column)) for column in zip(*map(_NUMBER_REGEX.split, texts))]


def format_pattern(texts: Iterable[str]) -> str:
    """Merge `texts`, which differ only in numbers, into a pattern like `layers.{0..31}.weight`."""
    return "".join(
        variants[0] if len(variants) == 1 else f"{{{format_ranges(map(int, variants))}}}"
        for variants in _collect_token_variants(texts)
    )


def partition_into_exact_patterns(names: Sequence[str]) -> list[list[str]]:
    """Partition `names`, which differ only in numbers, so each group's pattern matches only it."""
    variant_counts = [len(parts) for parts in _collect_token_variants(names)]
    if prod(variant_counts) == len(set(names)):
        return [list(names)]
    token_index = next(index for index, count in enumerate(variant_counts) if count > 1)
    parts = group_by(names, lambda name: _NUMBER_REGEX.split(name)[token_index])
    return [group for part in parts.values() for group in partition_into_exact_patterns(part)]
