"""Which command a state's last attempt ran, so that its success is not taken for another command's."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

from holdoff.cli.state_file import replace_file


class CommandRecord:
    """A file that identifies the command. It holds only a digest, since arguments may hold a secret."""

    def __init__(self, directory: str, command: Sequence[str]) -> None:
        self._path = Path(directory, "command.sha256")
        self._digest = hashlib.sha256(b"\0".join(map(os.fsencode, command))).hexdigest()

    def save(self) -> None:
        if self._saved() != self._digest:
            replace_file(str(self._path), self._digest)

    def is_of_another(self) -> bool:
        """Whether a different command is recorded. A state that `holdoff replay` wrote has none."""
        return self._saved() not in (None, self._digest)

    def _saved(self) -> str | None:
        try:
            return self._path.read_text("ascii", "replace").strip()
        except FileNotFoundError:
            return None
