"""
Detects deadlocks and mismatched transfers on MPI, and raises the same error on every rank.

Sends never block, and a collective starts only after its group has exchanged tokens that show that
all members have the same signature. A rank can therefore block only in a receive. After
`_REPORT_DELAY_SECONDS`, it reports to rank 0 the route that it awaits, and its message count on
each route. If the reports show no in-flight message that matches an awaited route, no rank can be
the first to make progress. This holds regardless of the reports' age, so a slow rank is never
diagnosed as deadlocked.
"""

import os
import pickle
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from hashlib import blake2b
from math import inf
from time import monotonic
from typing import NamedTuple

import numpy as np
from mpi4py import MPI
from xdsl.ir import Operation

from xdsl_shard.dialects.locations import describe_op
from xdsl_shard.errors import RunError
from xdsl_shard.runtime.deadlock_messages import (
    describe_device_states,
    describe_undelivered_message,
)
from xdsl_shard.runtime.mpi.communicators import CommunicatorCache, RankGroup
from xdsl_shard.runtime.mpi.coordinator import list_barrier_rounds
from xdsl_shard.runtime.mpi.point_to_point import PointToPoint, convert_mpi_error
from xdsl_shard.runtime.mpi.probe_throttle import ProbeThrottle
from xdsl_shard.runtime.recording import Step

_REPORT_DELAY_SECONDS = 0.1
"""How long a rank waits for a message before it sends a `_WaitReport` to rank 0."""

_TOKEN_TAG, _REPORT_TAG, _DIAGNOSIS_TAG = range(3)
_MONITOR_CHANNEL = 0
_USER_CHANNEL = 2


class _Route(NamedTuple):
    channel: int
    source: int
    destination: int
    tag: int

    def resolve_wildcards(self, status: MPI.Status) -> _Route:
        """Return the route of the message that a receive on this route matched."""
        source = status.source if self.source == MPI.ANY_SOURCE else self.source
        return self._replace(source=source, tag=status.tag if self.tag == MPI.ANY_TAG else self.tag)

    def iterate_matching_routes(self) -> Iterable[_Route]:
        """Yield the receive routes, including wildcards, that match a message on this route."""
        for source in (self.source, MPI.ANY_SOURCE):
            for tag in (self.tag, MPI.ANY_TAG):
                yield self._replace(source=source, tag=tag)


class _MonitoredReceive(MPI.Request):
    route: _Route
    op: Operation
    status: MPI.Status | None = None
    """None until the receive has completed."""


class _WaitReport(NamedTuple):
    net_send_counts: Counter[_Route]
    """For each route, the messages that this rank has sent minus those that it has received."""
    send_locations: Mapping[_Route, str]
    """The location of the sending op, for routes whose messages must be received."""
    location: str | None = None
    """The location of the blocked op, or None if the rank has returned."""
    signature: str = ""
    awaited_route: _Route | None = None
    """None if no message can unblock the rank: it has returned or received a mismatched token."""


def _compute_token(*values: object) -> np.ndarray:
    """Return an 8-byte digest of `values`."""
    return np.frombuffer(blake2b(repr(values).encode(), digest_size=8).digest(), np.uint8)


def _count_in_flight(counts_by_rank: Iterable[Counter[_Route]]) -> Counter[_Route]:
    """Return the number of sent but unreceived messages on each route."""
    total = Counter[_Route]()
    for counts in counts_by_rank:
        total.update(counts)
    return +total


def _diagnose_reports(reports: Mapping[int, _WaitReport]) -> str | None:
    """Return the error message, "" if the call succeeded, or None if a rank can make progress."""
    in_flight = _count_in_flight(report.net_send_counts for report in reports.values())
    receivable_routes = {
        receive_route for route in in_flight for receive_route in route.iterate_matching_routes()
    }
    if any(report.awaited_route in receivable_routes for report in reports.values()):
        return None
    if waiting := [report for _, report in sorted(reports.items()) if report.location]:
        mismatched = [report for report in waiting if report.awaited_route is None]
        cause = "the devices' transfers do not match" if mismatched else "deadlock"
        states = {
            rank: f"waits at {report.location}{report.signature}"
            if report.location
            else "has returned"
            for rank, report in reports.items()
        }
        return f"{(mismatched or waiting)[0].location}: {cause}; {describe_device_states(states)}"
    for route in sorted(in_flight):
        if location := reports[route.source].send_locations.get(route):
            return describe_undelivered_message(location, route.source, route.destination)
    return ""


class DeadlockMonitor(PointToPoint):
    """
    Point-to-point messaging with deadlock detection.

    `comm` is the user's communicator, from which `comm_cache` was created. Every rank must call
    `finish` at the end of each program call.
    """

    def __init__(self, comm_cache: CommunicatorCache, comm: MPI.Comm) -> None:
        super().__init__(comm_cache)
        self._comm = comm_cache.monitor_comm
        self._channels = [self._comm, comm_cache.buffered_comm, comm]
        self._net_send_counts = Counter[_Route]()
        self._send_ops: dict[_Route, Operation] = {}
        self._pending_receives: list[_MonitoredReceive] = []
        self._reports: dict[int, _WaitReport] = {}

    def send_copy(
        self, op: Operation | None, comm: MPI.Comm, memory: np.ndarray, rank: int, tag: int
    ) -> None:
        self.comm_cache.send_copy(comm, memory, rank, tag)
        if rank != MPI.PROC_NULL:
            route = _Route(self._channels.index(comm), self.comm_cache.rank, int(rank), int(tag))
            self._net_send_counts[route] += 1
            if op is not None:
                self._send_ops[route] = op

    def isend(
        self, op: Operation, comm: MPI.Comm, memory: np.ndarray, rank: int, tag: int
    ) -> MPI.Request:
        self.send_copy(op, comm, memory, rank, tag)
        return MPI.Request()

    def irecv(
        self, op: Operation, comm: MPI.Comm, memory: np.ndarray, rank: int, tag: int
    ) -> MPI.Request:
        if rank == MPI.PROC_NULL:
            return super().irecv(op, comm, memory, rank, tag)
        receive = _MonitoredReceive(comm.Irecv(memory, rank, tag))
        receive.route = _Route(
            self._channels.index(comm), int(rank), self.comm_cache.rank, int(tag)
        )
        receive.op = op
        self._pending_receives.append(receive)
        return receive

    def wait(self, request: MPI.Request, signature: str = "") -> MPI.Status:
        if isinstance(request, _MonitoredReceive):
            self._wait_until(
                lambda: request.status is not None, request.op, signature, request.route
            )
        return self.test(request)[1]

    def test(self, request: MPI.Request) -> tuple[bool, MPI.Status]:
        if not isinstance(request, _MonitoredReceive):
            return super().test(request)
        self._poll_receives()
        return request.status is not None, request.status or MPI.Status()

    def send_buffered(
        self, op: Operation | None, array: np.ndarray, rank: int, tag: int, buffer_type: str
    ) -> None:
        self.send_copy(op, self.comm_cache.buffered_comm, _compute_token(buffer_type), rank, tag)
        super().send_buffered(op, array, rank, tag, buffer_type)

    def receive_buffered(
        self, op: Operation, array: np.ndarray, rank: int, tag: int, buffer_type: str
    ) -> int:
        expected, signature = _compute_token(buffer_type), f" (a message of {buffer_type})"
        comm, status = self.comm_cache.buffered_comm, MPI.Status()
        if rank == MPI.ANY_SOURCE:  # See `PointToPoint.receive_buffered`.
            route = _Route(self._channels.index(comm), rank, self.comm_cache.rank, int(tag))
            self._wait_until(lambda: comm.Iprobe(MPI.ANY_SOURCE, tag, status), op, signature, route)
            rank = status.source
        rank = self._receive_token(op, signature, expected, comm, rank, tag)
        return super().receive_buffered(op, array, rank, tag, buffer_type)

    def _receive_chunk(self, op: Operation, chunk: np.ndarray, rank: int, tag: int) -> MPI.Status:
        return self.wait(self.irecv(op, self.comm_cache.buffered_comm, chunk, rank, tag))

    def reset_after_failure(self) -> Counter[tuple[int, int, int]]:
        self._cancel_receives()
        counts = Counter[tuple[int, int, int]]()
        for route, count in self._net_send_counts.items():
            if route.channel == _USER_CHANNEL:
                counts[route.source, route.destination, route.tag] = count
        self._clear_state()
        return counts

    def prepare_rendezvous(
        self,
        op: Operation,
        group: RankGroup,
        signature: str,
        peer_transfers: Mapping[int, tuple[object, object]],
    ) -> Step:
        """
        Return a step that completes once all of `group` has entered it with the same `signature`.
        `peer_transfers` maps a world rank to what this rank will send to it and receive from it,
        which must mirror that peer's entry for this rank.
        """
        members, position = group.members, group.rank
        group_token = _compute_token(members, signature)
        rounds = [
            (
                [
                    (rank, _compute_token(signature, sent, received))
                    for rank, (sent, received) in peer_transfers.items()
                ],
                [
                    (rank, _compute_token(signature, received, sent))
                    for rank, (sent, received) in peer_transfers.items()
                ],
            )
        ]
        # A dissemination barrier: round k synchronizes a rank with its 2^(k+1) - 1 predecessors.
        for destination, source in list_barrier_rounds(members, members[position]):
            rounds.append(([(destination, group_token)], [(source, group_token)]))
        signature_suffix = f" ({signature})"

        def run_rendezvous() -> None:
            for outgoing, incoming in rounds:
                for rank, token in outgoing:
                    self.send_copy(None, self._comm, token, rank, _TOKEN_TAG)
                for rank, token in incoming:
                    self._receive_token(op, signature_suffix, token, self._comm, rank, _TOKEN_TAG)

        return run_rendezvous

    def _receive_token(
        self,
        op: Operation,
        signature: str,
        expected: np.ndarray,
        comm: MPI.Comm,
        rank: int,
        tag: int,
    ) -> int:
        """Receive a token and return its sender. If it is not `expected`, wait for a diagnosis."""
        actual = np.empty_like(expected)
        status = self.wait(self.irecv(op, comm, actual, rank, tag), signature)
        if actual.data != expected.data:
            self._wait_until(lambda: False, op, signature)
        return status.source

    def finish(self) -> None:
        """Wait until every rank has returned, or raise the `RunError` that prevents that."""
        while self._pending_receives:
            self.wait(self._pending_receives[0])
        self._wait_until(lambda: False)

    def _wait_until(
        self,
        is_done: Callable[[], bool],
        op: Operation | None = None,
        signature: str = "",
        awaited_route: _Route | None = None,
    ) -> None:
        """Poll until `is_done()` or a diagnosis arrives. `op` is None if the rank has returned."""
        report_time = monotonic() + (_REPORT_DELAY_SECONDS if awaited_route else 0)
        throttle = ProbeThrottle()
        while True:
            if self._poll_receives():
                report_time = min(report_time, monotonic() + _REPORT_DELAY_SECONDS)
            if is_done():
                return
            if monotonic() >= report_time:
                report_time = inf
                send_locations = {
                    route: describe_op(send_op) for route, send_op in self._send_ops.items()
                }
                report = _WaitReport(
                    self._net_send_counts,
                    send_locations,
                    op and describe_op(op),
                    signature,
                    awaited_route,
                )
                self._send_object(report, 0, _REPORT_TAG)
            if (diagnosis := throttle.run_probe(self._poll_diagnosis)) is not None:
                return self._end_call(diagnosis)
            os.sched_yield()
            self.comm_cache.coordinator.poll()

    def _poll_receives(self) -> bool:
        """Test the pending receives and update the counts. Return True if any completed."""
        pending_count = len(self._pending_receives)
        for receive in self._pending_receives:
            if receive.status is not None:  # It completed in a call that then raised.
                continue
            status = MPI.Status()
            try:
                is_complete = receive.Test(status)
            except MPI.Exception as error:
                receive.status = status
                self._net_send_counts[receive.route.resolve_wildcards(status)] -= (
                    1  # Message consumed.
                )
                raise convert_mpi_error(receive.op, error) from error
            if is_complete:
                receive.status = status
                if not status.Is_cancelled():
                    self._net_send_counts[receive.route.resolve_wildcards(status)] -= 1
        self._pending_receives = [
            receive for receive in self._pending_receives if receive.status is None
        ]
        return len(self._pending_receives) < pending_count

    def _send_object(self, value: object, rank: int, tag: int) -> None:
        self.send_copy(None, self._comm, np.frombuffer(pickle.dumps(value), np.uint8), rank, tag)

    def _receive_message(self, channel: int, source: int, tag: int) -> tuple[int, bytearray]:
        """Receive the next matching message, and return its sender and contents."""
        message = self._channels[channel].Mprobe(source, tag, status := MPI.Status())
        message.Recv(contents := bytearray(status.count))
        self._net_send_counts[_Route(channel, status.source, self.comm_cache.rank, tag)] -= 1
        return status.source, contents

    def _poll_diagnosis(self) -> str | None:
        if self.comm_cache.rank == 0:
            return self._process_reports()
        if not self._comm.Iprobe(0, _DIAGNOSIS_TAG):
            return None
        return pickle.loads(self._receive_message(_MONITOR_CHANNEL, 0, _DIAGNOSIS_TAG)[1])

    def _process_reports(self) -> str | None:
        """On rank 0, receive new reports. If they yield a diagnosis, send it to all ranks."""
        has_new_report = False
        while self._comm.Iprobe(MPI.ANY_SOURCE, _REPORT_TAG, status := MPI.Status()):
            rank, contents = self._receive_message(_MONITOR_CHANNEL, status.source, _REPORT_TAG)
            self._reports[rank], has_new_report = pickle.loads(contents), True
        if not has_new_report or len(self._reports) < self.comm_cache.size:
            return None
        if (diagnosis := _diagnose_reports(self._reports)) is not None:
            for rank in range(1, self.comm_cache.size):
                self._send_object(diagnosis, rank, _DIAGNOSIS_TAG)
        return diagnosis

    def _end_call(self, error: str) -> None:
        """Discard undelivered messages and reset the state. Raise `error` unless it is empty."""
        self._cancel_receives()
        counts_by_rank = (
            self.comm_cache.coordinator.allgather(self._net_send_counts)
            if error
            else [self._net_send_counts]
        )
        for route in _count_in_flight(counts_by_rank).elements():
            if route.destination == self.comm_cache.rank:
                self._receive_message(route.channel, route.source, route.tag)
        self._clear_state()
        if error:
            raise RunError(error)

    def _cancel_receives(self) -> None:
        self._pending_receives = [
            receive for receive in self._pending_receives if receive.status is None
        ]
        for receive in self._pending_receives:
            receive.Cancel()
        while self._pending_receives:
            with suppress(RunError):
                self._poll_receives()

    def _clear_state(self) -> None:
        for state in (
            self._net_send_counts,
            self._send_ops,
            self._reports,
            self._self_message_counts,
        ):
            state.clear()
