"""Notes and progress bars. They go to standard error, which leaves standard output for results."""

import os
import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from align.system import processes

LOG_SECONDS = 15  # between progress lines, where standard error is a file and cannot hold a bar

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_results = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def printable(text: str) -> str:
    """Return the text with its control characters spelled out, so that data cannot drive the terminal."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def say(text: str, result: bool = False, any_process: bool = False) -> None:
    """Print a note, or a `result` on standard output. Only the main process prints, unless `any_process` may."""
    if any_process or processes.is_main():
        (_results if result else _console).print(printable(text))


class _Diversion:
    """Sends standard output to standard error, until the last thread that entered has left."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._undo = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if self._users == 0:
                self._divert()
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if self._users == 0:
                self._undo.close()

    def _divert(self) -> None:
        with suppress(OSError, AttributeError):  # a program without a console has no such streams
            sys.stdout.flush()
            original = os.dup(1)  # child processes write to the descriptor, and know nothing of sys.stdout
            self._undo.callback(os.close, original)
            self._undo.callback(os.dup2, original, 1)
            os.dup2(2, 1)
            self._undo.callback(sys.stdout.flush)
        self._undo.enter_context(redirect_stdout(sys.stderr))


printing_to_stderr = _Diversion()  # within `with printing_to_stderr`, nothing can spoil a command's results


@contextmanager
def progress(label: str, total: int, done: int = 0, transient: bool = False) -> Iterator[Callable[[int, str], None]]:
    """Show a bar with the time left. Call what this yields with the count done so far and a note."""
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=20),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        TextColumn("{task.fields[note]}", markup=False),
    )
    hidden = not (_console.is_terminal and processes.is_main())
    bar = Progress(*columns, console=_console, transient=transient, speed_estimate_period=3600, disable=hidden)
    task = bar.add_task(label, total=total, completed=done, note="")
    began = logged = bar.get_time()

    def advance(count: int, note: str) -> None:
        nonlocal logged
        bar.update(task, completed=count, note=note)
        now = bar.get_time()
        if bar.disable and now - logged >= LOG_SECONDS and count > done:
            logged = now
            left = round((now - began) * (total - count) / (count - done))
            say(f"{label} {count}/{total}, {left // 60}:{left % 60:02d} left  {note}".rstrip())

    if bar.disable:
        yield advance
    else:
        with bar:
            yield advance
