"""A state record in a file of its own."""

import contextlib
import os
import shutil

from holdoff.core.state import MAX_RECORD_SIZE, State, StateError


def read_state(path: str) -> State:
    with open(path, "rb") as file:
        content = file.read(MAX_RECORD_SIZE + 1)
    try:
        return State.from_json(content)
    except StateError as error:
        raise StateError(f"{path}: {error}. The file was left as it is") from None


def write_state(path: str, state: State) -> None:
    """Replace the file whole, so that a crash or a full disk leaves the old record."""
    target = os.path.realpath(path)
    temporary = f"{target}.{os.getpid()}.tmp"
    try:
        with open(temporary, "w", encoding="ascii") as file:
            file.write(state.to_json() + "\n")
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(target, temporary)
        os.replace(temporary, target)
        _sync_directory(os.path.dirname(target))
    except OSError as error:
        raise OSError(error.errno, f"the state was not saved: {error.strerror}", path) from None
    finally:
        with contextlib.suppress(OSError):
            os.unlink(temporary)


def _sync_directory(path: str) -> None:
    """Make a rename outlast a power cut, on systems that allow it."""
    with contextlib.suppress(OSError):
        directory = os.open(path, os.O_RDONLY)
        try:
            os.fsync(directory)
        finally:
            os.close(directory)
