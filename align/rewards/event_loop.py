"""The one event loop on which `async` reward functions run.

It lasts, because a client is bound to the loop that first used it. It has its own thread, because in a notebook the
main thread already runs a loop.
"""

import asyncio
import os
import threading
from collections.abc import Coroutine
from concurrent.futures import wait
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar

Result = TypeVar("Result")


def run(coroutine: Coroutine[Any, Any, Result]) -> Result:
    """Wait for its result. An interrupt cancels it."""
    loop = _loop(os.getpid())
    future = asyncio.run_coroutine_threadsafe(coroutine, loop)
    try:
        while not future.done():
            wait([future], timeout=0.5)  # on Windows, Ctrl-C cannot end a wait without a limit
    except KeyboardInterrupt:
        future.cancel()
        responds = threading.Event()
        loop.call_soon_threadsafe(responds.set)
        try:
            responds.wait(0.5)
        finally:
            if not responds.is_set():  # a blocking call holds its thread, so later runs need another loop
                _loop.cache_clear()
        raise
    return future.result()


@cache
def _loop(process_id: int) -> asyncio.AbstractEventLoop:
    """A thread does not survive a fork, so each process has a loop of its own."""
    loop = asyncio.new_event_loop()

    def serve() -> None:
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # a task's sys.exit also reaches whoever awaits that task
                loop.run_forever()

    threading.Thread(target=serve, name="align rewards", daemon=True).start()
    return loop
