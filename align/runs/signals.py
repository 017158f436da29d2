"""Turning Ctrl-C and SIGTERM into a request, so that a step can end first."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from align.system.watchdog import stop_request


@contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """Yield an event that Ctrl-C or SIGTERM sets, to ask for a checkpoint. A second Ctrl-C stops at once.

    A reward function that keeps the step from ending is broken off with `RewardInterrupted`.
    """
    stop = threading.Event()

    def request(number: int, _: object) -> None:
        if stop.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        stop.set()

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, request) for number in numbers}
    token = stop_request.set(stop)
    try:
        yield stop
    finally:
        stop_request.reset(token)
        for number, handler in previous.items():
            signal.signal(number, handler)
