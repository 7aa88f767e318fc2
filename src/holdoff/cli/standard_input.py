"""Giving each attempt of `holdoff run` the same standard input, or saying that it cannot have it."""

import errno
import os

from holdoff.cli.common import print_error


class StandardInput:
    """Rewinds descriptor 0 before each retry, since every attempt shares it and so its position."""

    def __init__(self) -> None:
        self._start: int | None = None
        self._needs_warning = False
        self._is_used = False
        try:
            self._start = os.lseek(0, 0, os.SEEK_CUR)  # not 0: a shell may have read some of the file
        except OSError as error:
            self._needs_warning = error.errno == errno.ESPIPE and not os.isatty(0)

    def prepare(self) -> None:
        """Call before each attempt starts."""
        if self._is_used and self._start is not None:
            os.lseek(0, self._start, os.SEEK_SET)
        elif self._is_used and self._needs_warning:
            self._needs_warning = False
            print_error(
                "warning: standard input is a pipe or socket, which cannot be rewound, so a retry gets only what"
                " earlier attempts left unread; give it a file with < FILE, or nothing with < /dev/null"
            )
        self._is_used = True
