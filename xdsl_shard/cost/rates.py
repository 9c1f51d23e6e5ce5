"""The machine parameters from which execution times are estimated."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from numbers import Real
from os import PathLike

from xdsl_shard.errors import InputError, format_suggestion, require_type
from xdsl_shard.layout import Grid
from xdsl_shard.layout.integers import Integer, maximum
from xdsl_shard.support.text_files import parse_toml, read_utf8

_ZERO_ALLOWED_KEYS = ("op_seconds", "latency_seconds")


@dataclass(frozen=True)
class Link:
    """Overrides of the default latency and bandwidth for one grid axis."""

    latency_seconds: float | None = None
    bytes_per_second: float | None = None

    def __post_init__(self) -> None:
        for key in _get_rate_names(Link):
            if (value := getattr(self, key)) is not None:
                _require_valid_rate(key, value, "Link")


@dataclass(frozen=True)
class Rates:
    """Machine parameters. The defaults approximate one CPU core per device, on a single host."""

    flops_per_second: float = 5e10
    """The flop rate of matrix products, convolutions and other contractions."""
    loop_flops_per_second: float = 2e10
    """The flop rate of all other arithmetic."""
    memory_bytes_per_second: float = 1e10
    sweep_bytes_per_second: float = 3e10
    """Replaces `memory_bytes_per_second` in stencil loops, whose rows stay in cache."""
    op_seconds: float = 2e-6
    latency_seconds: float = 1e-5
    bytes_per_second: float = 4e9
    axes: Mapping[str, Link] = field(default_factory=dict, hash=False)
    """Per-axis overrides, keyed by axis name or by axis index as a string."""

    def __post_init__(self) -> None:
        for key in _get_rate_names(Rates):
            _require_valid_rate(key, getattr(self, key), "Rates")
        require_type("axes", self.axes, Mapping, "a mapping from axis names to Link")
        for name, link in self.axes.items():
            require_type(f"axes[{name!r}]", link, Link, "a Link")

    def estimate_transfer_seconds(self, axes: Sequence[int | str], nbytes: Integer) -> Integer:
        """Return the time of a collective that receives `nbytes`, using the slowest of `axes`."""
        if not axes:
            return 0.0 * nbytes
        links = [self.axes.get(str(axis), Link()) for axis in axes]
        latency = max(
            self.latency_seconds if link.latency_seconds is None else link.latency_seconds
            for link in links
        )
        bandwidth = min(link.bytes_per_second or self.bytes_per_second for link in links)
        return latency + nbytes / bandwidth

    def estimate_local_copy_seconds(
        self, result_bytes: Integer, received_bytes: Integer
    ) -> Integer:
        """Return the time for a collective to copy the part of its result that is already local."""
        return 2 * maximum(result_bytes - received_bytes, 0) / self.memory_bytes_per_second

    def resolve_axis_names(self, grid: Grid) -> Rates:
        """Return a copy in which the named axes of `grid` are also keyed by axis index."""
        links_by_index = {
            str(axis): self.axes[name]
            for axis, name in enumerate(grid.axis_names)
            if name in self.axes
        }
        return replace(self, axes={**self.axes, **links_by_index})

    @staticmethod
    def load(path: str | PathLike[str]) -> Rates:
        return Rates.parse(read_utf8(path), str(path))

    @staticmethod
    def parse(text: str, source: str = "rates") -> Rates:
        """Parse TOML `text` with any subset of the fields, and a table `[axes.NAME]` per `Link`."""
        table = parse_toml(text, source)
        axes = table.pop("axes", {})
        if not isinstance(axes, dict) or not all(isinstance(t, dict) for t in axes.values()):
            raise InputError(f"{source}: 'axes' must hold a table for each grid axis")
        links = {
            name: Link(**_parse_rate_values(link, Link, f"{source}: axes.{name}"))
            for name, link in axes.items()
        }
        return Rates(**_parse_rate_values(table, Rates, source), axes=links)

    def to_toml(self) -> str:
        def format_fields(rates: Rates | Link) -> list[str]:
            values = {key: getattr(rates, key) for key in _get_rate_names(type(rates))}
            return [f"{key} = {float(n)!r}" for key, n in values.items() if n is not None]

        output_lines = format_fields(self)
        for name, link in self.axes.items():
            output_lines += [
                "",
                f"[axes.{json.dumps(name, ensure_ascii=False)}]",
                *format_fields(link),
            ]
        return "\n".join(output_lines) + "\n"


def _get_rate_names(rates_type: type[Rates | Link]) -> list[str]:
    return [rate_field.name for rate_field in fields(rates_type) if rate_field.name != "axes"]


def _require_valid_rate(key: str, value: float, context: str) -> None:
    require_type(key, value, Real, "a number")
    if not (value > 0 or (value == 0 and key in _ZERO_ALLOWED_KEYS)):
        raise InputError(f"{context}: '{key}' must be a positive number, not {value!r}")


def _parse_rate_values(
    table: Mapping[str, object], rates_type: type[Rates | Link], context: str
) -> dict[str, float]:
    rates: dict[str, float] = {}
    for key, value in table.items():
        if key not in _get_rate_names(rates_type):
            raise InputError(
                f"{context}: unknown rate "
                f"'{key}'{format_suggestion(key, _get_rate_names(rates_type))}"
            )
        if isinstance(value, bool) or not isinstance(value, int | float):
            raise InputError(f"{context}: '{key}' must be a number, not {value!r}")
        _require_valid_rate(key, value, context)
        rates[key] = float(value)
    return rates
