"""Comparing two formulas with math-verify, in a process of its own that runs this file.

A reply such as 9^9^9^9 keeps SymPy busy for ever. math-verify's own time limit needs the main thread, and starts a
process for every call on Windows. So it is off, and the process ends itself when a comparison takes too long.
"""

import atexit
import faulthandler
import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import replace
from functools import cache, lru_cache

SECONDS = 5.0  # for one comparison
OUT_OF_TIME = 1  # the status with which faulthandler ends a process


class _Worker:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[str] | None = None
        atexit.register(self._stop)

    def compare(self, expected: str, given: str) -> bool:
        with self._lock:
            for _ in range(2):  # a process that was killed from outside says nothing about the reply
                try:
                    verdict = self._ask(json.dumps([expected, given, SECONDS]))
                except BaseException:
                    self._stop()  # or its late verdict would answer the next question
                    raise
                if verdict:
                    return bool(json.loads(verdict))
                if self._stop() == OUT_OF_TIME:
                    break
            return False

    def _ask(self, question: str) -> str:
        """The line that the process answers with, which is empty if it has ended."""
        is_new = self._process is None
        process = self._process = self._process or subprocess.Popen(
            [sys.executable, "-P", __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            start_new_session=True,  # out of Ctrl-C's reach
        )
        assert process.stdin and process.stdout
        if is_new and not process.stdout.readline():
            raise RuntimeError("math-verify does not load. Install it with pip install math-verify")
        with suppress(OSError):
            print(question, file=process.stdin, flush=True)
        return process.stdout.readline()

    def _stop(self) -> int | None:
        """Returns the status with which the process ended."""
        process, self._process = self._process, None
        if process is None:
            return None
        with suppress(subprocess.TimeoutExpired):
            process.communicate(timeout=0.5)
        process.kill()
        return process.wait()


@cache
def _worker(process_id: int) -> _Worker:
    """A forked process must not share its parent's pipes, so each process has a worker of its own."""
    return _Worker()


@lru_cache(maxsize=4096)
def equivalent(expected: str, given: str) -> bool:
    """Whether two formulas in LaTeX are equal. They are not if it takes too long to tell."""
    return _worker(os.getpid()).compare(expected, given)


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    verdicts, sys.stdout = sys.stdout, sys.stderr
    from math_verify import LatexExtractionConfig, parse, verify

    # Its list of units to drop has letters such as `t` and `ab`, which would make 2t equal to 2.
    config = LatexExtractionConfig()
    config = replace(config, normalization_config=replace(config.normalization_config, units=False))

    def read(formula: str) -> list[object]:
        return parse(f"\\boxed{{{formula}}}", [config], parsing_timeout=0)

    verify(read(r"\frac{x}{2}"), read("0.5x"), timeout_seconds=0)  # the slow first call is no reply's fault
    print("ready", file=verdicts, flush=True)
    for question in sys.stdin:
        expected, given, seconds = json.loads(question)
        faulthandler.dump_traceback_later(seconds, exit=True)
        verdict = verify(read(expected), read(given), timeout_seconds=0)
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(bool(verdict)), file=verdicts, flush=True)


if __name__ == "__main__":
    _serve()
