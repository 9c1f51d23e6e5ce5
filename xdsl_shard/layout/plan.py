"""Plans: a grid, and the splits of selected named tensors over it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from numbers import Integral
from os import PathLike
from typing import Any, NoReturn

from xdsl_shard.errors import InputError, format_suggestion, require_type
from xdsl_shard.layout import Axes, Grid
from xdsl_shard.layout.grid import MAX_DEVICES
from xdsl_shard.support.text_files import parse_toml, read_utf8

type SplitSpec = Sequence[str | Sequence[str]]
"""For each leading dimension of a tensor, the name of a grid axis or a list of them."""

_TABLE_NAMES = ("arguments", "results", "values")

_NAME_PRIORITY = (slice(-1), slice(-1, None))
"""Slices of a value's names in lookup order: its own names and aliases, then its `argN`."""


class ArgumentName(str):
    """An argument name with `aliases`, as for shared weights. Plans and array files accept both."""

    aliases: tuple[str, ...]

    def __new__(cls, name: str, aliases: Sequence[str] = ()) -> ArgumentName:
        self = super().__new__(cls, name)
        self.aliases = tuple(aliases)
        return self


def get_aliases(name: str) -> tuple[str, ...]:
    return name.aliases if isinstance(name, ArgumentName) else ()


@dataclass(frozen=True)
class Plan:
    """A grid and sharding constraints. Propagation chooses the layouts of unlisted tensors."""

    grid: Mapping[str, int]
    """The size of each axis, outermost first."""
    arguments: Mapping[str, SplitSpec] = field(default_factory=dict)
    """Splits keyed by argument name, glob or `argN`."""
    results: Mapping[str, SplitSpec] = field(default_factory=dict)
    """Splits keyed by `resultN` or glob."""
    names: Sequence[str] | None = None
    """The argument names. Defaults to the SSA names."""
    values: Mapping[str, SplitSpec] = field(default_factory=dict)
    """Splits of intermediate values and uses, by name or glob. See `transforms/value_names.py`."""
    source: str = field(default="plan", compare=False)
    """The name of this plan in error messages."""

    @staticmethod
    def load(path: str | PathLike[str]) -> Plan:
        return Plan.parse(read_utf8(path), str(path))

    @staticmethod
    def parse(text: str, source: str = "plan") -> Plan:
        return Plan.from_dict(parse_toml(text, source), source)

    @staticmethod
    def from_dict(table: Mapping[str, Any], source: str = "plan") -> Plan:
        """Build a plan from `table`, which has the structure of the TOML file."""
        require_type(source, table, Mapping, "a mapping")
        valid_keys = ("grid", "names", *_TABLE_NAMES)
        for key in table:
            if key not in valid_keys:
                hint = (
                    format_suggestion(str(key), valid_keys)
                    or f"; the keys are {', '.join(valid_keys)}"
                )
                raise InputError(f"{source}: unknown key '{key}'{hint}")
        return Plan(**{"grid": {}, **table}, source=source)

    def __post_init__(self) -> None:
        if not isinstance(self.grid, Mapping) or not self.grid:
            self.raise_error("it needs a grid, such as: grid = { dp = 2, tp = 2 }")
        for axis, size in self.grid.items():
            if not isinstance(axis, str):
                self.raise_error(f"grid axis {axis!r} needs a string as its name")
            if isinstance(size, bool) or not isinstance(size, Integral) or int(size) < 1:
                self.raise_error(f"grid axis '{axis}' needs a positive integer size, not {size!r}")
        if (device_count := self.device_grid.size) > MAX_DEVICES:
            self.raise_error(f"the grid has {device_count} devices, and the limit is {MAX_DEVICES}")
        if self.names is not None:
            if not _is_string_list(self.names):
                self.raise_error(f"'names' must be a list of strings, not {self.names!r}")
            if len(set(self.names)) < len(self.names):
                duplicate = next(name for name in self.names if self.names.count(name) > 1)
                self.raise_error(f"'names' lists '{duplicate}' twice")
        for table in _TABLE_NAMES:
            if not isinstance(getattr(self, table), Mapping):
                self.raise_error(f"'{table}' must be a table")
            for key, splits in getattr(self, table).items():
                if not isinstance(key, str):
                    self.raise_error(f"[{table}] key {key!r} must be a string, such as 'arg0'")
                self._parse_split_spec(f"[{table}] '{key}'", splits)

    @property
    def device_grid(self) -> Grid:
        return Grid(tuple(map(int, self.grid.values())), axis_names=tuple(self.grid))

    def raise_error(self, message: str) -> NoReturn:
        raise InputError(f"{self.source}: {message}")

    def resolve_entries(
        self, table: str, candidates: Sequence[Sequence[str]]
    ) -> dict[int, tuple[str, tuple[Axes, ...]]]:
        """
        Match the keys of `table` against `candidates`, which lists the names of each value.

        Return the key and the split axes for each matched candidate index.
        """
        index_by_name: dict[str, int] = {}
        for name_slice in _NAME_PRIORITY:
            for index, names in enumerate(candidates):
                for name in names[name_slice] or names:
                    index_by_name.setdefault(name, index)
        entries: dict[int, tuple[str, tuple[Axes, ...]]] = {}
        for key, splits in getattr(self, table).items():
            axes = self._parse_split_spec(f"[{table}] '{key}'", splits)
            matches = [index_by_name[key]] if key in index_by_name else _match_glob(key, candidates)
            if not matches:
                self.raise_error(
                    f"[{table}] '{key}' matches nothing{format_suggestion(key, index_by_name)}"
                )
            for index in matches:
                other_key, other_axes = entries.setdefault(index, (key, axes))
                if _strip_trailing_unsplit_dims(other_axes) != _strip_trailing_unsplit_dims(axes):
                    name = candidates[index][0]
                    self.raise_error(f"[{table}] '{other_key}' and '{key}' disagree about '{name}'")
        return entries

    def to_toml(self, comments: Mapping[str, str] | None = None) -> str:
        """Return the plan as TOML. `comments` maps entry keys to trailing comments."""

        def format_value(value: object) -> str:
            return json.dumps(value, ensure_ascii=False)

        def format_key(key: str) -> str:
            return key if key.isascii() and key.isidentifier() else format_value(key)

        lines = [
            f"grid = {{ {', '.join(f'{format_key(a)} = {n}' for a, n in self.grid.items())} }}"
        ]
        if self.names is not None:
            lines += ["names = [", *(f"  {format_value(name)}," for name in self.names), "]"]
        for table in _TABLE_NAMES:
            if entries := getattr(self, table):
                lines += ["", f"[{table}]"]
                for key, splits in entries.items():
                    comment = " ".join((comments or {}).get(key, "").split())
                    lines.append(
                        f"{format_key(key)} = {format_value(splits)}{comment and '  # '}{comment}"
                    )
        return "\n".join(lines) + "\n"

    def to_split_spec(self, axes: Sequence[Axes]) -> SplitSpec:
        """
        Convert `axes`, the grid axis indices of each dimension, to a plan entry of axis names.
        """
        names = list(self.grid)
        dims = [[names[axis] for axis in dim] for dim in _strip_trailing_unsplit_dims(tuple(axes))]
        return [dim[0] if len(dim) == 1 else dim for dim in dims]

    def _parse_split_spec(self, context: str, splits: object) -> tuple[Axes, ...]:
        if isinstance(splits, Mapping):
            self.raise_error(f"{context} is a table; put a name that has dots in quotes")
        if not isinstance(splits, list | tuple):
            self.raise_error(
                f'{context} needs a list with an entry per dimension, such as [[], "tp"]'
            )
        dims = [[entry] if isinstance(entry, str) else entry for entry in splits]
        if not all(map(_is_string_list, dims)):
            self.raise_error(f"{context}: each entry must be an axis name or a list of axis names")
        used_names, axis_names = [name for dim in dims for name in dim], list(self.grid)
        for name in used_names:
            if name not in axis_names:
                hint = (
                    format_suggestion(name, axis_names) or f"; its axes are {', '.join(axis_names)}"
                )
                self.raise_error(f"{context}: the grid has no axis '{name}'{hint}")
            if used_names.count(name) > 1:
                self.raise_error(f"{context} uses axis '{name}' twice")
        return tuple(tuple(map(axis_names.index, dim)) for dim in dims)


type PlanLike = str | PathLike[str] | Mapping[str, Any] | Plan


def resolve_plan(plan: PlanLike) -> Plan:
    """Convert the `plan` argument of a public function to a `Plan`."""
    require_type("plan", plan, str | PathLike | Mapping | Plan, "a path, a dict or a Plan")
    if isinstance(plan, Plan):
        return plan
    return Plan.from_dict(plan) if isinstance(plan, Mapping) else Plan.load(plan)


def _is_string_list(value: object) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, str) for item in value)


def _match_glob(pattern: str, candidates: Sequence[Sequence[str]]) -> list[int]:
    """
    Return the indices of `candidates` that match `pattern`, in `_NAME_PRIORITY` order.

    Positional names such as `argN` are tried only if no other name matches.
    """
    for name_slice in _NAME_PRIORITY:
        if matches := [
            index
            for index, names in enumerate(candidates)
            if any(fnmatchcase(name, pattern) for name in names[name_slice] or names)
        ]:
            return matches
    return []


def _strip_trailing_unsplit_dims(axes: tuple[Axes, ...]) -> tuple[Axes, ...]:
    while axes and not axes[-1]:
        axes = axes[:-1]
    return axes
