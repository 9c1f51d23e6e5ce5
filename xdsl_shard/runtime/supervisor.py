"""
The process that `mpiexec` starts for each rank: `supervisor.py SOCKET COMMAND...`.

Only a parent can read a process's exit status, so this runs the command as its child and reports
the status to `launch`. It kills the child as soon as the connection closes, regardless of how the
launcher exited. For fast start-up, it is run by path and imports nothing from the package.
"""

import os
import signal
import socket
import sys
from contextlib import suppress
from threading import Thread

LAUNCHER_FD_VARIABLE = "XDSL_SHARD_LAUNCHER_FD"
"""The environment variable with the file descriptor of a rank's connection to the launcher."""

RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMI_ID", "PMIX_RANK")


def supervise_rank(address: str, command: list[str]) -> None:
    channel = socket.socket(socket.AF_UNIX)
    channel.connect(address)
    channel.set_inheritable(True)
    rank = next((os.environ[name] for name in RANK_VARIABLES if name in os.environ), "0")

    # The rank writes directly to the launcher's streams. The output of `mpiexec` goes to a log.
    _, streams, _, _ = socket.recv_fds(channel, 1, 3)
    if not streams:
        os._exit(1)
    for descriptor, stream in enumerate(streams):
        if descriptor > 0 or rank == "0":
            os.dup2(stream, descriptor)
        os.close(stream)

    child_pid = os.posix_spawnp(
        command[0], command, os.environ | {LAUNCHER_FD_VARIABLE: str(channel.fileno())}
    )

    def report_exit() -> None:
        # WNOWAIT leaves the child unreaped, so that its PID cannot be reused.
        with suppress(OSError):  # The job is already ending.
            wait_result = os.waitid(os.P_PID, child_pid, os.WEXITED | os.WNOWAIT)
            assert wait_result is not None
            status = (
                wait_result.si_status
                if wait_result.si_code == os.CLD_EXITED
                else -wait_result.si_status
            )
            if status == 0:
                os._exit(0)
            channel.sendall(f"[{rank}, {status}, null]\n".encode())

    Thread(target=report_exit, daemon=True).start()
    try:
        channel.recv(1)
    finally:
        os.kill(child_pid, signal.SIGKILL)
        os.waitpid(child_pid, 0)
        os._exit(1)


if __name__ == "__main__":
    supervise_rank(sys.argv[1], sys.argv[2:])
