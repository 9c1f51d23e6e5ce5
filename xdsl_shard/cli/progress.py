"""A terminal progress indicator for long-running operations."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Event, Thread

_UPDATE_INTERVAL_SECONDS = 1.0
_CLEAR_LINE = "\r\x1b[K"


@contextmanager
def show_progress(activity: str, is_enabled: bool = True) -> Iterator[None]:
    """Show `activity` and the elapsed time on stderr, once per second, if stderr is a terminal."""
    if not is_enabled or not sys.stderr.isatty():
        yield
        return
    start, done = time.monotonic(), Event()

    def print_updates() -> None:
        while not done.wait(_UPDATE_INTERVAL_SECONDS):
            # End with a carriage return, so that a warning overwrites this line.
            line = f"{_CLEAR_LINE}{activity}... {time.monotonic() - start:.0f} s\r"
            print(line, end="", file=sys.stderr, flush=True)

    (thread := Thread(target=print_updates, daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        print(_CLEAR_LINE, end="", file=sys.stderr, flush=True)
