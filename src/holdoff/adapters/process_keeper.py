"""The parent of one attempt's process. It outlives the controller, so that the exit status is never lost.

`ProcessLauncher` runs this file as a script, with the standard library alone. Only the keeper signals the child,
and only while the child is unreaped, so no signal can reach a process id that has been used again.

The keeper writes the attempt's record, and reads requests from a named pipe: one byte each, `STOP` or a signal's
number. It is alive exactly as long as that pipe has a reader.
"""

import contextlib
import fcntl
import json
import math
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from typing import IO, Any

__all__: list[str] = []

RECORD_VERSION = 2  # it added `silent_for`, `output` and `has_helpers`, each written only where it applies
STOP = 0
ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT)  # go to the whole group, as from a terminal

_PR_SET_CHILD_SUBREAPER = 36
_TAIL = 4096  # bytes of each stream, which patterns see if the child fails
_HELPERS_AFTER_FAILURE = 1.0  # seconds: enough for a `tee`, and no long delay for the retry
_LOOK_FOR_PARENT = 0.2  # seconds
_LONGEST_SOCKET_DIRECTORY = 60  # a socket's whole path must fit in about 100 bytes


class Keeper:
    """Starts one child, passes signals to it, and records its progress and its end."""

    def __init__(self, spec: dict[str, Any], notify: socket.socket) -> None:
        self.spec, self.notify = spec, notify
        self.record = {"version": RECORD_VERSION, "key": spec["key"], "attempt": spec["attempt"]}
        self.record |= {"progress_at": None, "finished_at": None, "returncode": None}
        self.utc_offset = time.time() - time.monotonic()  # fixed, so that a clock that jumps changes no duration
        self.progress_at: float | None = None  # the output's threads set this too
        self.kill_at: float | None = None
        self.is_discarded = self.was_signalled = False
        self.copiers: list[threading.Thread] = []
        self.tails: dict[int, bytes] = {}  # the end of what was copied to each descriptor
        self.writing_since: dict[int, float] = {}  # for each descriptor that a copier is writing to
        self.write_error: str | None = None  # why standard output was lost, though someone wanted it
        self.requests = os.open(spec["requests"], os.O_RDWR | os.O_NONBLOCK)
        # Signals arrive as bytes on the same pipe as requests do.
        signal.set_wakeup_fd(self.requests, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, signal.SIGHUP, *ENDING_SIGNALS):
            if number == signal.SIGCHLD or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda *_: None)

    def start(self) -> None:
        spec = self.spec
        self.adopts_orphans = adopt_orphans()
        death_pipe = os.pipe()
        stdout = stderr = None
        if spec["reads_output"]:
            stdout = subprocess.PIPE
            stderr = subprocess.STDOUT if os.path.sameopenfile(1, 2) else subprocess.PIPE  # keeps their order
        self.write_record()  # first: from here on, the attempt is never started again
        self.launched_at = self.alive_at = self.now()
        env = spec["env"] | {"NOTIFY_SOCKET": self.notify.getsockname()}
        if spec["hang_after"] is not None:
            env["WATCHDOG_USEC"] = str(int(spec["hang_after"] * 1e6))
            env.pop("WATCHDOG_PID", None)  # if systemd set it, it names another process
        try:
            self.child = subprocess.Popen(
                spec["command"],
                cwd=spec["cwd"],
                env=env,
                stdout=stdout,
                stderr=stderr,
                process_group=0,
                preexec_fn=lambda: die_with_keeper(death_pipe),
            )
        except OSError:
            os.unlink(spec["record"])
            raise
        for stream, target in ((self.child.stdout, 1), (self.child.stderr, 2)):
            if stream is not None:
                self.copiers.append(threading.Thread(target=self.copy, args=(stream, target), daemon=True))
                self.copiers[-1].start()

    def supervise(self) -> None:
        """Serve until the child and all that it started are gone, and the record says how it ended."""
        while (returncode := self.reap()) is None:
            if self.kill_at is not None and self.now() >= self.kill_at:
                self.send(signal.SIGKILL)
                self.kill_at = None
            if self.now() >= self.hangs_at():
                self.record["silent_for"] = self.spec["hang_after"]
                self.stop()
            if not self.is_discarded and self.spec["stops_with"] not in (None, os.getppid()):
                self.discard()
            if self.progress() != self.record["progress_at"]:
                self.record["progress_at"] = self.progress()
                with contextlib.suppress(OSError):  # it is written again with the exit status
                    self.write_record()
            self.serve(self.seconds_to_next_timer())
        self.child.returncode, finished_at = returncode, self.now()
        if not self.is_discarded:
            self.kill_at = None
        self.record |= {"progress_at": self.progress(finished_at), "finished_at": finished_at, "returncode": returncode}
        self.wait_for_helpers()
        self.kill_descendants()
        while any(copier.is_alive() for copier in self.copiers) and (self.kill_at is None or self.now() < self.kill_at):
            self.serve(0.01)
        self.serve(0)
        self.record["progress_at"] = self.progress(finished_at)
        if self.write_error is not None and returncode in (0, -signal.SIGPIPE):  # it may have ended too soon to be told
            self.record |= {"returncode": -signal.SIGPIPE, "write_error": self.write_error}
        if returncode > 0 and self.tails:
            self.record["output"] = b"\n".join(self.tails.copy().values()).decode(errors="replace")
        while True:
            try:
                return self.write_record()
            except OSError as error:  # on a full disk, hold on to the status until there is room or it is discarded
                if isinstance(error, FileNotFoundError) or self.kill_at is not None:
                    return None
                self.serve(0.2)

    def wait_for_helpers(self) -> None:
        """Give what the child left running, such as a `tee` or a `gzip`, time to finish its work."""
        was_stopped = self.is_discarded or self.was_signalled or "silent_for" in self.record
        has_succeeded, grace = self.child.returncode == 0 and not was_stopped, self.spec["grace"]
        until = self.now() + (grace if has_succeeded else min(grace, _HELPERS_AFTER_FAILURE))
        if has_succeeded and self.has_descendants():
            with contextlib.suppress(OSError):
                self.write_record(has_helpers=True)  # now, so that no abort or time-out hides the success
        while self.has_descendants() and not (has_succeeded and self.was_signalled):
            if self.now() >= until:
                if has_succeeded:
                    said = f"holdoff: killing what the command left running, {grace:g}s after it succeeded\n"
                    with contextlib.suppress(OSError):
                        if select.select([], [2], [], 0)[1]:
                            os.write(2, said.encode())
                return
            self.serve(0.05)

    def serve(self, timeout: float | None) -> None:
        """Wait up to `timeout`, then handle the requests, signals and sd_notify messages that have come."""
        select.select([self.requests, self.notify.fileno()], [], [], timeout)
        with contextlib.suppress(BlockingIOError):
            while True:
                if b"READY=1" in (lines := self.notify.recv(4096).splitlines()):
                    self.note_progress()
                elif b"WATCHDOG=1" in lines:
                    self.alive_at = self.now()
        with contextlib.suppress(BlockingIOError):
            for request in os.read(self.requests, 256):
                if request == STOP:
                    self.discard()
                elif request != signal.SIGCHLD:
                    self.was_signalled |= request in ENDING_SIGNALS
                    self.send(request)

    def discard(self) -> None:
        self.is_discarded = True
        self.stop()

    def stop(self) -> None:
        if self.kill_at is None:
            self.kill_at = self.now() + self.spec["grace"]
            self.send(signal.SIGTERM)

    def hangs_at(self) -> float:
        """When the child counts as hung. The time that it waits for a slow reader of its output does not count."""
        if self.spec["hang_after"] is None or self.is_discarded or "silent_for" in self.record:
            return math.inf
        blocked_for = self.now() - min(self.writing_since.copy().values(), default=self.now())
        return float(self.alive_at + self.spec["hang_after"] + blocked_for)

    def seconds_to_next_timer(self) -> float:
        timers = [self.now() + (_LOOK_FOR_PARENT if self.spec["stops_with"] else 3600), self.kill_at]
        timers.append(max(self.hangs_at(), self.now() + 0.05))  # it keeps moving while output is blocked
        if self.record["progress_at"] is None and self.spec["progress_after"] is not None:
            timers.append(self.launched_at + self.spec["progress_after"])
        return max(0.0, min(at for at in timers if at is not None) - self.now())

    def progress(self, now: float | None = None) -> float | None:
        """When the child first made progress, if it has."""
        times = [self.progress_at]
        if (after := self.spec["progress_after"]) is not None and (now or self.now()) >= self.launched_at + after:
            times.append(self.launched_at + after)
        return min((at for at in times if at is not None), default=None)

    def note_progress(self) -> None:
        self.alive_at = self.now()
        if self.progress_at is None:
            self.progress_at = self.now()
            os.write(self.requests, bytes([signal.SIGCHLD]))  # wakes the main thread

    def copy(self, stream: IO[bytes], target: int) -> None:
        """Pass output on, and look for the text. If nobody reads it any more, the child gets a broken pipe too."""
        text, tail = os.fsencode(self.spec["progress_text"] or ""), b""
        with stream, contextlib.suppress(OSError):
            while chunk := os.read(stream.fileno(), 65536):
                if not text:
                    self.alive_at = self.now()
                elif text in tail[max(0, len(tail) + 1 - len(text)) :] + chunk:
                    self.note_progress()
                tail = self.tails[target] = (tail + chunk)[-max(_TAIL, len(text)) :]
                self.pass_on(chunk, target)

    def pass_on(self, chunk: bytes, target: int) -> None:
        began = self.writing_since[target] = self.now()
        try:
            while chunk:
                select.select([], [target], [])  # someone else may have made it non-blocking
                with contextlib.suppress(BlockingIOError):
                    chunk = chunk[os.write(target, chunk) :]
        except OSError as error:
            if target == 1 and not isinstance(error, BrokenPipeError):
                self.write_error = error.strerror
            raise
        finally:
            self.alive_at = min(self.now(), self.alive_at + self.now() - began)
            del self.writing_since[target]

    def send(self, number: int) -> None:
        if self.child.returncode is None:
            with contextlib.suppress(OSError):
                to_group = number in ENDING_SIGNALS and os.getpgid(self.child.pid) == self.child.pid
                (os.killpg if to_group else os.kill)(self.child.pid, number)

    def reap(self) -> int | None:
        """The child's return code, once it has ended. Orphans that end before it are reaped on the way."""
        while True:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if pid in (0, self.child.pid):
                return os.waitstatus_to_exitcode(status) if pid else None

    def has_descendants(self) -> bool:
        try:
            if not self.adopts_orphans:
                os.killpg(self.child.pid, 0)
            while self.adopts_orphans and os.waitpid(-1, os.WNOHANG)[0]:
                pass
        except OSError:
            return False
        return True

    def kill_descendants(self) -> None:
        if not self.adopts_orphans:
            with contextlib.suppress(OSError):
                os.killpg(self.child.pid, signal.SIGKILL)
            return
        with contextlib.suppress(ChildProcessError):  # none is left
            while True:
                if not os.waitpid(-1, os.WNOHANG)[0]:
                    for orphan in own_children():  # whose children become ours in turn
                        with contextlib.suppress(PermissionError):
                            os.kill(orphan, signal.SIGKILL)
                    self.serve(0.1)

    def write_record(self, **more: object) -> None:
        path = self.spec["record"]
        with open(f"{path}.tmp", "w", encoding="ascii") as file:
            if "output" in self.record:
                os.fchmod(file.fileno(), 0o600)  # it may hold a secret
            file.write(json.dumps(self.record | more) + "\n")
            file.flush()
            os.fsync(file.fileno())
        os.replace(f"{path}.tmp", path)

    def now(self) -> float:
        return time.monotonic() + self.utc_offset


def adopt_orphans() -> bool:
    """On Linux, become the parent of every descendant that loses its own, even one that has left the group."""
    try:
        import ctypes

        return os.path.isdir("/proc/self") and not ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    except (ImportError, AttributeError, OSError):
        return False


def own_children() -> Iterator[int]:
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as stat:
            if int(stat.read().rpartition(b")")[2].split()[1]) == os.getpid():
                yield int(pid)


def die_with_keeper(death_pipe: tuple[int, int]) -> None:
    """On Linux, have the kernel kill the child's group when the keeper's pipe closes. Called in the child."""
    if sys.platform == "linux":
        for end in death_pipe:
            fcntl.fcntl(end, fcntl.F_SETOWN, -os.getpid())
            fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)


@contextlib.contextmanager
def notify_socket() -> Iterator[socket.socket]:
    """Where the child may send sd_notify messages, in a directory that is private to this user."""
    base = os.environ.get("TMPDIR", "")
    if not (os.path.isabs(base) and os.path.isdir(base) and len(os.fsencode(base)) <= _LONGEST_SOCKET_DIRECTORY):
        base = "/tmp"
    os.mkdir(directory := f"{base}/holdoff-{os.urandom(6).hex()}", 0o700)
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify:
            notify.bind(f"{directory}/notify")
            notify.setblocking(False)
            yield notify
    finally:
        with contextlib.suppress(OSError):
            os.unlink(f"{directory}/notify")
        with contextlib.suppress(OSError):
            os.rmdir(directory)


def main(spec_fd: int, reply_fd: int, lock_fd: int) -> None:
    """Start the child and supervise it. The key's lock is held through the start, even if the controller dies."""

    def reply(error: OSError | None) -> None:
        with contextlib.suppress(BrokenPipeError), open(reply_fd, "w", encoding="ascii") as file:
            print(json.dumps(error and [error.errno, error.strerror, error.filename]), file=file)

    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:  # or a file of ours would stand in for a closed stream
        os.set_inheritable(spare, True)
    os.close(spare)
    with open(spec_fd, "rb") as file:
        spec = json.load(file)
    with contextlib.ExitStack() as stack:
        try:
            keeper = Keeper(spec, stack.enter_context(notify_socket()))
            keeper.start()
        except OSError as error:
            reply(error)
            return
        reply(None)
        os.close(lock_fd)
        keeper.supervise()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
