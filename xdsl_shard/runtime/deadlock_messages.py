"""Deadlock error messages, shared by the simulator and the MPI monitor."""

from collections.abc import Mapping, Sequence

import numpy as np


def describe_device_states(states: Mapping[int, str]) -> str:
    """
    Group devices by state: `device 0-2, 5 waits at f.mlir:3: shard.recv; device 3-4 has returned`.
    """
    devices_by_state: dict[str, list[int]] = {}
    for device, state in sorted(states.items()):
        devices_by_state.setdefault(state, []).append(device)
    return "; ".join(
        f"device {_format_ranges(devices)} {state}" for state, devices in devices_by_state.items()
    )


def describe_undelivered_message(location: str, sender: int, receiver: int) -> str:
    return f"{location}: device {receiver} returned without receiving what device {sender} sent"


def _format_ranges(indices: Sequence[int]) -> str:
    """Format sorted `indices` as ranges, such as `0-2, 5`."""
    runs = np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else f"{run[0]}" for run in runs)
