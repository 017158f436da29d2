"""Noticing that a reward function hangs, and breaking it off so that the run can be saved."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Protocol

from align.errors import RewardInterrupted
from align.system.terminal import say

NOTICE_SECONDS = 30.0  # that a call may take before a line says so
GRACE_SECONDS = 3.0  # that a call may take once the run has been asked to stop
POLL_SECONDS = 0.1


class Steps(Protocol):
    done: int
    steps: int


@dataclass(frozen=True)
class Run:
    """What reward functions and their watchdog know of the run that is training."""

    learner: Steps
    report_hang: Callable[[bool], None]  # told True when a function seems to hang, and False if it returns after all


current_run: ContextVar[Run | None] = ContextVar("current_run", default=None)
stop_request: ContextVar[threading.Event | None] = ContextVar("stop_request", default=None)  # while a run can be saved


@contextmanager
def watching(learner: Steps, report_hang: Callable[[bool], None]) -> Iterator[None]:
    """Rewards that are scored within this block belong to this learner's run."""
    token = current_run.set(Run(learner, report_hang))
    try:
        yield
    finally:
        current_run.reset(token)


class Watchdog:
    """Times the calls of reward functions from another thread, so that they can stay on the caller's own."""

    def __init__(self) -> None:
        self._patience = NOTICE_SECONDS
        self._describe: Callable[[], str] = str
        self._began = 0.0
        self._noticed = self._interrupted = False

    def begin(self, describe: Callable[[], str]) -> None:
        """Start the clock for the next call. `describe` names its function and row."""
        self._end_call()
        self._describe = describe

    @contextmanager
    def on_guard(self) -> Iterator[None]:
        """Where the run can be saved, an interrupt within this block becomes `RewardInterrupted`."""
        run, stop, finished = current_run.get(), stop_request.get(), threading.Event()
        self._describe = lambda: "A reward function"
        self._began = time.monotonic()
        self._noticed = self._interrupted = False
        thread = threading.Thread(target=self._watch, args=(run, stop, finished), daemon=True)
        try:
            with _letting_other_threads_run():
                thread.start()
                try:
                    yield
                finally:
                    finished.set()
                    thread.join()
                    if self._interrupted:
                        raise KeyboardInterrupt
        except KeyboardInterrupt as interrupt:
            if run is not None:
                run.report_hang(True)
            if stop is None:
                raise
            raise RewardInterrupted(f"{self._describe()} was broken off.") from interrupt
        self._end_call()
        if self._noticed and run is not None:
            run.report_hang(False)

    def _end_call(self) -> None:
        if self._interrupted:  # the function caught the interrupt, so its result is not to be trusted
            raise KeyboardInterrupt
        now = time.monotonic()
        self._patience = max(self._patience, 2 * (now - self._began))  # a function that is only slow is named once
        self._began = now

    def _watch(self, run: Run | None, stop: threading.Event | None, finished: threading.Event) -> None:
        noticed_call = None
        while not finished.wait(POLL_SECONDS):
            began = self._began
            seconds = time.monotonic() - began
            if seconds >= self._patience and noticed_call != began:
                noticed_call = began
                self._noticed = True
                if run is not None:
                    run.report_hang(True)
                advice = "saves the run, and the mended function resumes it" if stop else "stops it"
                notice = f"{self._describe()} has not returned after {seconds:.0f} seconds. Ctrl-C {advice}."
                say(notice, any_process=True)
            if seconds >= GRACE_SECONDS and stop is not None and stop.is_set():
                self._interrupted = True
                _interrupt_main_thread()
                finished.wait(GRACE_SECONDS)  # for the function to clean up


def _interrupt_main_thread() -> None:
    """Interrupt it as a second Ctrl-C does. Only a signal to that very thread wakes it from a blocking call."""
    if hasattr(signal, "pthread_kill"):
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
    else:
        signal.raise_signal(signal.SIGINT)


@contextmanager
def _letting_other_threads_run() -> Iterator[None]:
    """A runaway regular expression keeps every other thread waiting, except while it pauses for a signal's handler."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not (is_main_thread and hasattr(signal, "setitimer") and signal.getsignal(signal.SIGVTALRM) == signal.SIG_DFL):
        yield
        return
    signal.signal(signal.SIGVTALRM, lambda *_: time.sleep(0))
    signal.siginterrupt(signal.SIGVTALRM, False)
    signal.setitimer(signal.ITIMER_VIRTUAL, POLL_SECONDS / 2, POLL_SECONDS / 2)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, signal.SIG_DFL)
