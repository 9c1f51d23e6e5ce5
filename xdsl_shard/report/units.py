"""Human-readable formatting of quantities."""

from collections.abc import Sequence


def _format_quantity(number: float, base: int, units: Sequence[str]) -> str:
    """
    Format `number` to about three digits, in the largest of `units` in which it is at least 1.
    """
    power = 0
    while number >= base - 0.5 and power < len(units) - 1:
        number, power = number / base, power + 1
    return f"{number:{'.0f' if 100 <= number < 1e6 else '.3g'}} {units[power]}"


def format_bytes(number: float) -> str:
    return _format_quantity(number, 1024, ("B", "KiB", "MiB", "GiB", "TiB", "PiB"))


def format_bandwidth(number: float) -> str:
    return _format_quantity(number, 1000, ("B/s", "kB/s", "MB/s", "GB/s", "TB/s"))


def format_flops(number: float) -> str:
    return _format_quantity(number, 1000, ("flop", "kflop", "Mflop", "Gflop", "Tflop", "Pflop"))


def format_seconds(number: float) -> str:
    return _format_quantity(number * 1e6, 1000, ("µs", "ms", "s"))
