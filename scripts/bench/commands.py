"""Run other programs, and say in one line why one failed."""

import shlex
import subprocess
import sys
from pathlib import Path


class BenchError(Exception):
    """A failure that its message explains."""


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]


def output(*command: object, check: bool = True, cwd: Path | None = None) -> str:
    """Return a command's standard output, followed by its standard error."""
    words = [str(word) for word in command]
    done = subprocess.run(
        words, capture_output=True, text=True, errors="replace", check=False, cwd=cwd
    )
    if check and done.returncode:
        raise BenchError(
            f"{shlex.join(words)} ended with status {done.returncode}: "
            + last_line(done.stdout + done.stderr)
        )
    return done.stdout + done.stderr
