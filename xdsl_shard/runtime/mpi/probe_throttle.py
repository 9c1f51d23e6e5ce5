"""Keeps the cost of a polling loop independent of the number of unreceived messages."""

from collections.abc import Callable
from time import thread_time_ns

_NANOSECONDS_PER_POLL = 4000
"""The CPU time that each poll may spend on probes, on average."""

_MAX_SKIPS = 1000
"""Bounds the delay of a notice, also where the thread's CPU clock is coarse."""


class ProbeThrottle:
    """
    Skips probes in proportion to the CPU time of the last unsuccessful one.

    In MPICH, an `MPI_Iprobe` that matches nothing scans every unreceived message, and one poll
    delivers about one message. A loop that probes on each poll is therefore quadratic.
    """

    def __init__(self) -> None:
        self._skip_count = 0

    def run_probe[T](self, probe: Callable[[], T | None]) -> T | None:
        """Call `probe`, or return None while earlier calls are over their budget."""
        if self._skip_count:
            self._skip_count -= 1
            return None
        start_time = thread_time_ns()
        if (result := probe()) is None:
            self._skip_count = min(
                (thread_time_ns() - start_time) // _NANOSECONDS_PER_POLL, _MAX_SKIPS
            )
        return result
