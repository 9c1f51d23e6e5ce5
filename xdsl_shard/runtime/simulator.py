"""
Simulates every device of a grid in this process.

Each device is a greenlet, so only one runs at a time, and a device that blocks yields to the next
ready one. A run is therefore deterministic, and is deadlocked exactly when no device is ready.
"""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import copy_context
from dataclasses import dataclass
from functools import cached_property
from threading import Lock
from typing import Any

import numpy as np
from greenlet import getcurrent, greenlet
from xdsl.ir import Operation

from xdsl_shard.dialects.locations import describe_op
from xdsl_shard.errors import InputError, RunError, require_type
from xdsl_shard.layout import Grid
from xdsl_shard.layout.integers import are_static
from xdsl_shard.runtime.deadlock_messages import (
    describe_device_states,
    describe_undelivered_message,
)

MAX_SIMULATED_DEVICES = 4096


@dataclass(frozen=True)
class DeviceGroup:
    """The linear indices of the devices in a collective, ordered by position."""

    members: tuple[int, ...]

    @cached_property
    def key(self) -> frozenset[int]:
        return frozenset(self.members)


@dataclass(frozen=True)
class Participant:
    """One device's arguments to a collective."""

    op: Operation
    signature: Mapping[str, object]
    """The values that must match within the group, keyed by their names in error messages."""
    arrays: tuple[np.ndarray, ...]


@dataclass(frozen=True, eq=False)
class SimulatedMessage:
    op: Operation
    sender: int
    group: DeviceGroup
    array: np.ndarray


class _MessageQueue:
    """The pending messages to one device within one group. Each operation takes constant time."""

    def __init__(self) -> None:
        self.messages = OrderedDict[SimulatedMessage, None]()
        self._by_sender = defaultdict[int, deque[SimulatedMessage]](deque)

    def push(self, message: SimulatedMessage) -> None:
        self.messages[message] = None
        self._by_sender[message.sender].append(message)

    def pop(self, sender: int | None) -> SimulatedMessage | None:
        """Remove the oldest message from `sender`, or from any device if that is None."""
        if not self.messages:
            return None
        queue = self._by_sender[next(iter(self.messages)).sender if sender is None else sender]
        if not queue:
            return None
        del self.messages[message := queue.popleft()]
        return message


class _Scheduler:
    """The scheduling and communication state of one call of `Simulator.run`."""

    def __init__(self, device_count: int) -> None:
        self.device_count, self.caller = device_count, getcurrent()
        self.ready = deque(range(device_count))
        self.waiting: dict[int, Operation] = {}
        self.pending_collectives: dict[frozenset[int], dict[int, Participant]] = {}
        self.message_queues = defaultdict[tuple[int, frozenset[int]], _MessageQueue](_MessageQueue)
        self.blocked_receivers: set[int] = set()

    def run_devices[Result](self, function: Callable[[int], Result]) -> list[Result]:
        tasks = [greenlet(function) for _ in range(self.device_count)]
        for task in tasks:
            task.gr_context = copy_context()
        results: list[Any] = [None] * self.device_count
        device = 0
        try:
            while self.ready:
                device = self.ready.popleft()
                results[device] = tasks[device].switch(device)
        except RunError as error:
            if self.device_count > 1:
                error.args = (f"{error} (on device {device})",)
            raise
        finally:
            for task in filter(None, tasks):
                task.throw()  # Unwinds a device that is still blocked.
        if self.waiting:
            raise RunError(self._describe_deadlock())
        return results

    def block_device(self, device: int, op: Operation) -> None:
        self.waiting[device] = op
        self.caller.switch()

    def wake_device(self, device: int) -> None:
        del self.waiting[device]
        self.ready.append(device)

    def _describe_deadlock(self) -> str:
        first_op = self.waiting[min(self.waiting)]
        states = dict.fromkeys(range(self.device_count), "has returned") | _describe_waits(
            self.waiting
        )
        return f"{describe_op(first_op)}: deadlock; {describe_device_states(states)}"


def _describe_waits(waiting: Mapping[int, Operation]) -> dict[int, str]:
    return {device: f"waits at {describe_op(op)}" for device, op in waiting.items()}


def check_device_limit(grid: Grid) -> None:
    if grid.size > MAX_SIMULATED_DEVICES:
        raise InputError(
            f"@{grid.name}: the grid has {grid.size} devices, "
            f"and the simulator runs at most {MAX_SIMULATED_DEVICES}"
        )


class Simulator:
    """Runs a function once per device, and implements the communication between devices."""

    def __init__(self, grid: Grid | Sequence[int]):
        require_type("grid", grid, Grid | Iterable, "a Grid, or sizes such as [2, 3]")
        self.grid = grid if isinstance(grid, Grid) else Grid(tuple(grid))
        if not are_static(*self.grid.shape) or any(size < 1 for size in self.grid.shape):
            raise InputError(f"@{self.grid.name}: every axis of the grid needs a positive size")
        check_device_limit(self.grid)
        self.bytes_received: list[int] = [0] * self.grid.size
        """The bytes that each device received in the latest run."""
        self._scheduler: _Scheduler | None = None
        self._run_lock = Lock()

    def run[Result](self, function: Callable[[int], Result]) -> list[Result]:
        """Return `function(device)` for each linear device index. The first error stops all."""
        with self._run_lock:
            self.bytes_received = [0] * (device_count := len(self.bytes_received))
            scheduler = self._scheduler = _Scheduler(device_count)
            try:
                results = scheduler.run_devices(function)
            finally:
                self._scheduler = None
        if scheduler.message_queues:
            _check_messages_delivered(scheduler)
        return results

    def _get_scheduler(self, op: Operation) -> _Scheduler:
        if self._scheduler is None:
            raise RunError(f"{describe_op(op)}: devices communicate only within Simulator.run")
        return self._scheduler

    def join_collective(
        self,
        device: int,
        group: DeviceGroup,
        participant: Participant,
        group_function: Callable[..., Sequence[int]],
    ) -> None:
        """
        Block `device` until all of `group` has joined. The last device calls `group_function` with
        one sequence, indexed by position, for each of `participant.arrays`. That function returns
        the bytes that each device received.
        """
        scheduler = self._get_scheduler(participant.op)
        participants = scheduler.pending_collectives.setdefault(group.key, {})
        first = next(iter(participants.values()), participant)
        if first.signature != participant.signature:
            mismatched_key = next(
                key for key, value in first.signature.items() if participant.signature[key] != value
            )
            raise RunError(
                f"{describe_op(participant.op)}: the collectives of one group do not match in "
                f"their {mismatched_key}, "
                f"{first.signature[mismatched_key]} and {participant.signature[mismatched_key]}; "
                + describe_device_states(
                    _describe_waits({**scheduler.waiting, device: participant.op})
                )
            )
        participants[device] = participant
        if len(participants) < len(group.members):
            scheduler.block_device(device, participant.op)
            return
        del scheduler.pending_collectives[group.key]
        received = group_function(*zip(*(participants[member].arrays for member in group.members)))
        for member, byte_count in zip(group.members, received):
            self.bytes_received[member] += byte_count
            if member != device:
                scheduler.wake_device(member)

    def send(
        self, op: Operation, group: DeviceGroup, sender: int, receiver: int, array: np.ndarray
    ) -> None:
        """Enqueue a copy of `array` for `receiver`, without blocking."""
        scheduler = self._get_scheduler(op)
        scheduler.message_queues[receiver, group.key].push(
            SimulatedMessage(op, sender, group, array.copy())
        )
        if receiver in scheduler.blocked_receivers:
            scheduler.blocked_receivers.remove(receiver)
            scheduler.wake_device(receiver)

    def has_message(self, op: Operation, group: DeviceGroup, device: int) -> bool:
        return bool(self._get_scheduler(op).message_queues[device, group.key].messages)

    def receive(
        self, op: Operation, group: DeviceGroup, device: int, sender: int | None
    ) -> np.ndarray:
        """Wait for the oldest message in `group` from `sender`, or from any device if None."""
        scheduler = self._get_scheduler(op)
        while (message := scheduler.message_queues[device, group.key].pop(sender)) is None:
            scheduler.blocked_receivers.add(device)
            scheduler.block_device(device, op)
        if message.sender != device:
            self.bytes_received[device] += message.array.nbytes
        return message.array


def _check_messages_delivered(scheduler: _Scheduler) -> None:
    for (device, _), queue in sorted(scheduler.message_queues.items(), key=lambda item: item[0][0]):
        for message in queue.messages:
            if len(message.group.members) > 1:
                raise RunError(
                    describe_undelivered_message(describe_op(message.op), message.sender, device)
                )
