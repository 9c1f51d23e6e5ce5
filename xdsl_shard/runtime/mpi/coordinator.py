"""
Makes each operation on a communicator, such as a call or a gather, succeed or fail on all ranks.

An operation runs between two votes, in which every rank posts one word and reads the others'. The
entry vote compares the operation's name and arguments, and the exit vote its outcome. Ranks on one
host vote through shared memory. Everything else happens only when a vote is not unanimous, or when
a rank has to wait.

Between the votes, every wait polls for notices, so a rank that fails can make the others abandon
the operation. A blocking MPI collective cannot be abandoned, so its group first has a rendezvous,
which either every member passes or none does.
"""

import os
import threading
from array import array
from collections import deque
from collections.abc import Callable, Sequence
from functools import cache
from itertools import chain
from math import inf
from threading import get_ident
from time import monotonic, sleep
from typing import NamedTuple, NoReturn

from mpi4py import MPI
from xxhash import xxh3_64_intdigest

from xdsl_shard.errors import InputError, RunError, format_error_message
from xdsl_shard.runtime.job import abort, create_rank_error
from xdsl_shard.runtime.mpi.probe_throttle import ProbeThrottle

THREAD_MATCH_TIMEOUT_SECONDS = 10.0
"""How long ranks search for threads with matching operations before they report a mismatch."""

_STALL_SECONDS = 0.5
"""How long a rank waits before it sends a `_StallNotice`. The wait then continues."""

_INTERRUPT_TIMEOUT_SECONDS = 3.0
"""How long a `KeyboardInterrupt` may be deferred before it aborts the job."""

_MAX_PATH_HISTORY = 2**14
_SHARED_MEMORY_SPINS = range(500)
_REQUEST_SPINS = range(20)
_ATTEMPTS_PER_THREAD = 16

_NOTICE_TAG, _TOKEN_TAG, _VOTE_TAG, _UNMATCHED_TAG = range(4)
_READY_TOKEN, _END_TOKEN = b"", b"\1"
_VALUE_MASK = 2**54 - 1
_FAILED_VOTE = _VALUE_MASK

EXIT_CAUSE = "exited (sys.exit, MPI.Finalize or the end of the script)"

_DIVERGENCE_MESSAGE = (
    "took a different branch or trip count than rank {} in {}; "
    "a replicated value that controls it differs between the ranks"
)

type DescribeKey = Callable[[int], tuple[str, str]]
"""Maps a key's index to a plural noun phrase for what it identifies, and this rank's value."""


class _PeerFailure(BaseException):
    """Unwinds an operation that has failed on another rank."""


class _FailureNotice(NamedTuple):
    operation_count: int


class _StallNotice(NamedTuple):
    name: str
    operation_count: int
    vote_count: int
    path_length: int
    path_digest: int
    is_single_threaded: bool


class _ExitNotice(NamedTuple):
    """The last notice that a rank sends."""

    vote_count: int
    has_freed_comm: bool

    def describe_cause(self) -> str:
        if self.has_freed_comm:
            return "freed the communicator"
        return EXIT_CAUSE


class _OperationRequest(NamedTuple):
    """The operation that a rank requested, exchanged after an entry vote that was not unanimous."""

    name: str
    keys: tuple[int, ...] | None
    is_main_thread: bool
    has_timed_out: bool


class _RankFailure(NamedTuple):
    error_type: type[BaseException]
    message: str


@cache
def _hash_name(name: str) -> int:
    """Return a hash of `name` that is equal in all processes, unlike `hash(name)`."""
    return xxh3_64_intdigest(name.encode())


def list_barrier_rounds(members: Sequence[int], rank: int) -> list[tuple[int, int]]:
    """Return the destination and source of each round of a dissemination barrier."""
    index, count = members.index(rank), len(members)
    distances = (1 << round_index for round_index in range((count - 1).bit_length()))
    return [(members[(index + d) % count], members[index - d]) for d in distances]


def is_single_threaded() -> bool:
    """Return True if the main thread is the caller's only thread that is not a daemon."""
    return all(t.daemon or t is threading.main_thread() for t in threading.enumerate())


class Coordinator:
    """
    Runs operations between an entry vote and an exit vote of all ranks.

    `comm` must be a private duplicate. `reset_transports` is collective, and discards undelivered
    messages.
    """

    def __init__(self, comm: MPI.Intracomm, reset_transports: Callable[[], None]) -> None:
        self.comm, self.rank, self.size = comm, comm.rank, comm.size
        self.operation_count = 0
        """The number of operations entered, which is equal on all ranks."""
        self.vote_count = 0
        self.operation_name = ""
        """The name of the current or latest operation."""
        self.is_active = False
        """True between the two votes of an operation."""
        self.is_in_stalled_vote = False
        self.is_closed = False
        self.was_check_requested = False
        """True if any rank passed `requests_check` for the current operation."""
        self.latest_thread = get_ident()
        self.abandoned_sends: list[MPI.Request] = []
        """Sends of a failed operation, which complete when `reset_transports` receives them."""
        self._reset_transports = reset_transports
        self._all_ranks = tuple(range(self.size))
        self._peers = [rank for rank in self._all_ranks if rank != self.rank]
        self._vote_words = None if self._peers else memoryview(array("q", [0, 0]))
        self._sent_vote, self._received_vote = array("q", [0]), array("q", [0])
        self._vote_rounds = [
            (
                comm.Send_init(self._sent_vote, destination, _VOTE_TAG),
                comm.Recv_init(self._received_vote, source, _VOTE_TAG),
            )
            for destination, source in list_barrier_rounds(self._all_ranks, self.rank)
        ]
        self._token = bytearray(1)
        self._token_rounds: dict[tuple[int, ...], list[tuple[int, int, MPI.Prequest]]] = {}
        self._lock, self._notice_lock = threading.Lock(), threading.Lock()
        self._owner_thread: int | None = None
        self._is_in_collective = False
        self._interrupt: KeyboardInterrupt | None = None
        self._mismatch_deadline = inf
        self._path_length = self._path_digest = 0
        self._path_history = deque[int](maxlen=_MAX_PATH_HISTORY)
        self._failed_operation = -1
        self._program_count = 0
        self._stall_notices: dict[int, _StallNotice] = {}
        self._exit_notices: dict[int, _ExitNotice] = {}
        self._notice_sends: list[MPI.Request] = []
        self._end_token_sources: set[int] = set()
        self._probe_throttle = ProbeThrottle()
        self.progress_request = comm.Irecv(bytearray(), self.rank, _UNMATCHED_TAG)
        """Never completes. Testing it lets MPI make progress, in constant time unlike a probe."""

    def use_shared_memory(self, words: memoryview) -> None:
        """Vote through `words`: two zeroed int64 for each rank. Collective."""
        self._vote_words = words

    def run[T](
        self,
        name: str,
        function: Callable[[], T],
        keys: tuple[int, ...] | None = (),
        describe_key: DescribeKey | None = None,
        requests_check: bool = False,
    ) -> T:
        """
        Return `function()` if it succeeds on every rank, and otherwise raise on every rank.

        Different `keys` raise `InputError`; None matches any keys. A different `name` ends the
        job, because the ranks' later operations could not be paired. Nested calls do not vote.
        """
        if self._owner_thread == (thread := get_ident()):
            return function()
        with self._lock:
            if self.is_closed:
                self.require_open(name)
            self._owner_thread = self.latest_thread = thread
            self.operation_name = name
            try:
                error = None
                value = hash((_hash_name(name), keys or ()))
                if requests_check or keys is None:
                    value = self.rank  # Makes the vote fail, so that every rank compares requests.
                if self._vote(value) and not requests_check:
                    self.was_check_requested = False
                else:
                    error = self._compare_requests(name, keys, describe_key, value)
                if error is None:
                    self.operation_count += 1
                    self._mismatch_deadline = inf
                    try:
                        self.is_active = True
                        if self._interrupt is not None:
                            self._raise_interrupt()
                        result = function()
                        self.is_active = False
                    except BaseException as caught:
                        self.is_active = False
                        error = self._recover_from_failure(caught)
                    else:
                        if not self._vote(self._path_digest):
                            error = self._recover_from_failure(None)
                        elif self._interrupt is None:
                            return result
            except BaseException as unrecoverable:
                self._abort(self.rank, f"{format_error_message(unrecoverable)}, in {name}")
            finally:
                self._owner_thread = None
                if self._path_length:
                    self._path_length = self._path_digest = 0
                    self._path_history.clear()
            error, self._interrupt = self._interrupt or error, None
        assert error is not None
        try:
            raise error
        finally:
            del error  # The traceback refers to this frame, and to the arrays of the operation.

    def run_uncoordinated[T](self, name: str, function: Callable[[], T]) -> T:
        """Run `function` with no votes, so other ranks need not call it. An error ends the job."""
        with self._lock:
            self.require_open(name)
            try:
                return function()
            except BaseException as error:
                if self._peers:
                    abort(MPI.COMM_WORLD, error)
                raise

    def allocate_program_id(self) -> int:
        """Return a new program ID, which is equal on all ranks. Collective."""
        self._program_count = max(self.allgather(self._program_count)) + 1
        return self._program_count

    def require_open(self, name: str) -> None:
        if self.is_closed:
            raise InputError(f"{name}: the communicator has been freed, or MPI has been finalized")

    def run_collective[T](
        self, function: Callable[[], T], members: tuple[int, ...] | None = None
    ) -> T:
        """Call the blocking collective `function`, after a rendezvous of `members`."""
        if not self.is_active or self._is_in_collective:
            return function()
        self._is_in_collective = True
        self._run_rendezvous(members or self._all_ranks)
        result = function()
        self._is_in_collective = False
        if self._interrupt is not None:
            self._raise_interrupt()
        return result

    def allgather[T](self, value: T) -> list[T]:
        return self.run_collective(lambda: self.comm.allgather(value))

    def record_path(self, *decision: int) -> None:
        """Record a control-flow `decision`, which must be equal on all ranks."""
        self._path_length += 1
        self._path_digest = hash((self._path_digest, decision))
        self._path_history.append(self._path_digest)

    def wait_until(self, is_done: Callable[[], object]) -> None:
        """Poll `is_done`. Abandon the current operation if it fails on another rank."""
        for _ in _REQUEST_SPINS:
            if is_done():
                return
        stall_time = monotonic() + _STALL_SECONDS
        while not is_done():
            os.sched_yield()  # The peer may need this core.
            self.poll()
            if self.is_active and monotonic() > stall_time:
                stall_time = inf
                self._send_stall_notice()

    def poll(self) -> None:
        """Let MPI make progress. Abandon the current operation if it fails on another rank."""
        self._check_notices()
        if self.is_active and self._failed_operation == self.operation_count:
            raise _PeerFailure

    def _wait_deferring_interrupts(self, is_done: Callable[[], object], is_vote: bool) -> None:
        """Poll `is_done`, in a step of the protocol that no rank may abandon."""
        stall_time, interrupt_deadline = monotonic() + _STALL_SECONDS, inf
        while True:
            try:
                while not is_done():
                    os.sched_yield()
                    self._check_notices(is_vote)
                    if (now := monotonic()) > stall_time:
                        stall_time, self.is_in_stalled_vote = inf, is_vote
                        self._send_stall_notice()
                    if now > interrupt_deadline:
                        self._abort(
                            self.rank, f"KeyboardInterrupt, while waiting in {self.operation_name}"
                        )
                    if stall_time == inf:
                        sleep(1e-4)
                self.is_in_stalled_vote = False
                return
            except KeyboardInterrupt as interrupt:
                self._interrupt = interrupt
                deadline = monotonic() + _INTERRUPT_TIMEOUT_SECONDS
                interrupt_deadline = min(interrupt_deadline, deadline)

    def _wait_for_request(self, request: MPI.Request, is_vote: bool) -> None:
        for _ in _REQUEST_SPINS:
            if request.Test():
                return
        self._wait_deferring_interrupts(request.Test, is_vote)

    def _raise_interrupt(self) -> NoReturn:
        interrupt, self._interrupt = self._interrupt, None
        assert interrupt is not None
        raise interrupt

    def _vote(self, value: int) -> bool:
        """Wait until every rank has voted. Return True if all posted the same `value`."""
        self.vote_count = count = self.vote_count + 1
        value &= _VALUE_MASK
        if (words := self._vote_words) is None:
            return self._vote_by_messages(value)
        # One word holds the value and the vote's stamp, so no memory fence is needed. A rank is at
        # most one vote ahead of another, so two words for each rank suffice.
        stamp, start = count % 255 + 1, (count & 1) * self.size
        words[start + self.rank] = word = value << 8 | stamp
        is_unanimous = True
        for peer in self._peers:
            if words[index := start + peer] == word:
                continue
            for _ in _SHARED_MEMORY_SPINS:
                if words[index] == word:
                    break
            else:
                is_unanimous &= self._wait_for_word(words, index, stamp) == word
        return is_unanimous

    def _vote_by_messages(self, value: int) -> bool:
        """Vote by a dissemination barrier, in which a rank that sees a mismatch forwards -1."""
        sent, received = self._sent_vote, self._received_vote
        sent[0] = value
        for send, receive in self._vote_rounds:
            receive.Start()
            send.Start()
            self._wait_for_request(receive, True)
            send.Wait()
            if received[0] != value:
                sent[0] = -1
        return sent[0] == value

    def _wait_for_word(self, words: memoryview, index: int, stamp: int) -> int:
        self._wait_deferring_interrupts(lambda: words[index] & 255 == stamp, True)
        return words[index]

    def _run_rendezvous(self, members: tuple[int, ...]) -> None:
        """
        Run a dissemination barrier over `members`. A member leaves early only if it receives
        `_END_TOKEN` instead of `_READY_TOKEN`, so if one member passes then all have entered, and
        all pass.
        """
        if (rounds := self._token_rounds.get(members)) is None:
            rounds = self._token_rounds[members] = [
                (destination, source, self.comm.Recv_init(self._token, source, _TOKEN_TAG))
                for destination, source in list_barrier_rounds(members, self.rank)
            ]
        for destination, source, receive in rounds:
            receive.Start()
            self.comm.Isend(_READY_TOKEN, destination, _TOKEN_TAG).Free()
            self._wait_for_request(receive, False)
            if self._token[0]:
                self._token[0] = 0
                self._end_token_sources.add(source)
                self._is_in_collective = False
                raise _PeerFailure

    def _compare_requests(
        self, name: str, keys: tuple[int, ...] | None, describe_key: DescribeKey | None, value: int
    ) -> InputError | None:
        """After a failed entry vote, return the error to raise, or None to run the operation."""
        is_main_thread, attempt = threading.current_thread() is threading.main_thread(), 0
        while True:
            has_timed_out = monotonic() > self._mismatch_deadline
            requests = self.comm.allgather(
                _OperationRequest(name, keys, is_main_thread, has_timed_out)
            )
            first = requests[0]
            has_failed_rank = any(request.keys is None for request in requests)
            mismatched = [rank for rank, other in enumerate(requests) if other.name != first.name]
            if not mismatched and not has_failed_rank:
                mismatched = [rank for rank, r in enumerate(requests) if r.keys != first.keys]
            if not mismatched:
                self.was_check_requested = True
                return None
            has_threads = not all(request.is_main_thread for request in requests)
            if first.has_timed_out or not has_threads:
                break
            # Threads reach the lock in a different order on each rank. The ranks that differ from
            # rank 0 try another thread, as does rank 0 every `_ATTEMPTS_PER_THREAD` attempts.
            deadline = monotonic() + THREAD_MATCH_TIMEOUT_SECONDS
            self._mismatch_deadline = min(self._mismatch_deadline, deadline)
            attempt += 1
            if self.rank in mismatched or (self.rank == 0 and attempt % _ATTEMPTS_PER_THREAD == 0):
                self._yield_to_other_threads(name)
            if self._vote(value):
                self.was_check_requested = False
                return None
        self._mismatch_deadline = inf
        rank, hint = mismatched[0], "; give each thread a communicator of its own" * has_threads
        if (other := requests[rank]).name != first.name:
            self._abort(
                rank,
                f"is in {other.name}, but rank 0 is in {first.name}; "
                f"every rank must make the same calls in the same order{hint}",
            )
        assert describe_key and first.keys and other.keys
        index = next(i for i, (a, b) in enumerate(zip(first.keys, other.keys)) if a != b)
        descriptions = self.comm.allgather(describe_key(index) if self.rank in (0, rank) else None)
        (subject, expected), (_, actual) = descriptions[0], descriptions[rank]
        return InputError(
            f"the ranks were given different {subject}: "
            f"rank 0 has {expected}, but rank {rank} has {actual}{hint}"
        )

    def _yield_to_other_threads(self, name: str) -> None:
        self._owner_thread = None
        self._lock.release()
        try:
            sleep(2e-4)
        finally:
            self._lock.acquire()
        self.require_open(name)
        self._owner_thread, self.operation_name = get_ident(), name

    def _recover_from_failure(self, error: BaseException | None) -> BaseException:
        """
        End an operation that failed on some rank, and return the error for this rank to raise.

        `error` is None if this rank succeeded and has voted. Otherwise its traceback keeps the
        buffers of `abandoned_sends` alive.
        """
        if error is not None and self._is_in_collective:
            raise error
        failure = None
        if error is not None and not isinstance(error, _PeerFailure):
            error_types = (InputError, KeyboardInterrupt)
            error_type = next((t for t in error_types if isinstance(error, t)), RunError)
            failure = _RankFailure(error_type, format_error_message(error))
            self._send_notice(_FailureNotice(self.operation_count))
        for peer in self._peers:
            self.comm.Isend(_END_TOKEN, peer, _TOKEN_TAG).Free()
        if error is not None:
            self._vote(_FAILED_VOTE)
        failures, paths = zip(*self.comm.allgather((failure, self._path_digest)))
        for peer in set(self._peers) - self._end_token_sources:
            token = bytearray(1)
            while token != _END_TOKEN:
                self.comm.Recv(token, peer, _TOKEN_TAG)
        self._end_token_sources.clear()
        self._reset_transports()
        MPI.Request.Waitall(self.abandoned_sends)
        self.abandoned_sends.clear()
        self.comm.Barrier()

        if not any(failures):
            rank = next(rank for rank, path in enumerate(paths) if path != paths[0])
            self._abort(rank, _DIVERGENCE_MESSAGE.format(0, self.operation_name))
        if error is not None and (len(set(failures)) == 1 or isinstance(error, SystemExit)):
            return error
        # An interrupt takes precedence, since a script may catch the other errors and continue.
        rank, (error_type, message) = min(
            ((rank, failure) for rank, failure in enumerate(failures) if failure),
            key=lambda item: item[1].error_type is not KeyboardInterrupt,
        )
        shared_error = create_rank_error(error_type, rank, message)
        shared_error.__cause__ = error if failure else None
        return shared_error

    def _abort(self, rank: int, cause: str) -> NoReturn:
        abort(MPI.COMM_WORLD, create_rank_error(RunError, rank, cause))

    def _send_notice(self, notice: _FailureNotice | _StallNotice | _ExitNotice) -> None:
        self._notice_sends = [send for send in self._notice_sends if not send.Test()]
        self._notice_sends += [self.comm.isend(notice, peer, _NOTICE_TAG) for peer in self._peers]

    def _send_stall_notice(self) -> None:
        path = self._path_length, self._path_digest
        is_only_thread = is_single_threaded() and get_ident() == threading.main_thread().ident
        self._send_notice(
            _StallNotice(
                self.operation_name, self.operation_count, self.vote_count, *path, is_only_thread
            )
        )

    def _receive_notices(self) -> None:
        with self._notice_lock:
            # Between hosts, MPICH 5 finds a message from `ANY_SOURCE` reliably only with `Iprobe`.
            while self.comm.Iprobe(MPI.ANY_SOURCE, _NOTICE_TAG, status := MPI.Status()):
                match notice := self.comm.recv(None, status.source, _NOTICE_TAG):
                    case _FailureNotice():
                        self._failed_operation = max(self._failed_operation, notice.operation_count)
                    case _StallNotice():
                        self._stall_notices[status.source] = notice
                    case _ExitNotice():
                        self._exit_notices[status.source] = notice

    def _probe_notices(self) -> bool | None:
        return self.comm.Iprobe(MPI.ANY_SOURCE, _NOTICE_TAG) or None

    def _check_notices(self, is_vote: bool = False) -> None:
        """Abort the job if the notices show that the current wait can never complete."""
        if self._probe_throttle.run_probe(self._probe_notices):
            self._receive_notices()
        else:
            self.progress_request.Test()
        if self._exit_notices and (is_vote or self.is_active):
            for rank, notice in sorted(self._exit_notices.items()):
                if notice.vote_count < self.vote_count:
                    cause = f"{notice.describe_cause()} while rank {self.rank} waits for it"
                    self._abort(rank, f"{cause} in {self.operation_name}")
        if self._path_length and self._stall_notices:
            for rank, stall in list(self._stall_notices.items()):
                lag = self._path_length - stall.path_length
                if (
                    stall.operation_count == self.operation_count
                    and 0 <= lag < len(self._path_history)
                    and self._path_history[-1 - lag] != stall.path_digest
                ):
                    self._abort(
                        max(rank, self.rank),
                        _DIVERGENCE_MESSAGE.format(min(rank, self.rank), self.operation_name),
                    )

    def find_blocked_ranks(self) -> dict[int, str]:
        """Return the ranks that cannot continue until this one votes or exits, with the reason."""
        self._receive_notices()
        with self._notice_lock:
            stalls, exits = list(self._stall_notices.items()), list(self._exit_notices.items())
        return {
            rank: f"waits for the other ranks in {notice.name}"
            for rank, notice in stalls
            if notice.vote_count > self.vote_count and notice.is_single_threaded
        } | {rank: notice.describe_cause() for rank, notice in exits}

    def begin_close(self, has_freed_comm: bool) -> None:
        """Reject further operations, and send this rank's vote count to the other ranks."""
        # At exit, a daemon thread may be in an operation that will never end.
        is_idle = self._lock.acquire(timeout=-1 if has_freed_comm else _STALL_SECONDS)
        self.is_closed = True
        self._send_notice(_ExitNotice(self.vote_count if is_idle else -1, has_freed_comm))
        if is_idle:
            self._lock.release()

    def finish_close(self) -> bool:
        """Wait until all ranks have closed. Return True if all did so by freeing the comm."""
        while len(self._exit_notices) < len(self._peers):
            self._receive_notices()
            sleep(1e-3)
        MPI.Request.Waitall(self._notice_sends)
        for request in chain(*self._vote_rounds):
            request.Free()
        for *_, receive in chain(*self._token_rounds.values()):
            receive.Free()
        return all(notice.has_freed_comm for notice in self._exit_notices.values())
