"""The one loop. Every trainer and agent runs on it."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol, TypeVar

from align.files import replacing
from align.options.shared import Training
from align.records import Metrics
from align.runs.folder import RunFolder
from align.terminal import progress, say

SHOWN = ("reward", "kl", "return", "loss", "accuracy")

Kind = TypeVar("Kind", bound=Training)


class Learner(Protocol):
    """All that the loop knows of what it trains. Metrics may carry `samples`, which are rows for samples.jsonl."""

    done: int  # steps so far
    steps: int  # steps in all
    facts: Metrics  # about its data, for the summary

    def step(self) -> Metrics: ...
    def evaluate(self) -> Metrics: ...
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any]) -> None: ...
    def export(self, folder: Path) -> None: ...


def run(make_learner: Callable[[Kind], Learner], options: Kind) -> Metrics:
    """Train to the end, from the folder's checkpoint if it has one. Returns the summary."""
    folder = RunFolder(options)
    if folder.finished:
        return folder.summary
    learner = make_learner(options)  # all bad input is refused by now, and nothing is written yet
    with folder.claimed(learner.facts):
        seconds = _train(learner, folder, options)
        with replacing(folder.path / "model") as draft:
            draft.mkdir()
            learner.export(draft)
        results = _without_samples(learner.evaluate(), learner, folder)
        folder.report(status="finished", steps=learner.done, train_seconds=round(seconds, 3), eval=results)
    return folder.summary


def _train(learner: Learner, folder: RunFolder, options: Training) -> float:
    state, seconds = folder.load_checkpoint()
    if state is not None:
        learner.load_state_dict(state)
        say(f"Resuming {folder.path} from step {learner.done}.")
    del state
    saved_at = time.monotonic()
    with _stop_requests() as stop, progress(options.command, learner.steps, learner.done) as advance:
        while learner.done < learner.steps:
            began = time.perf_counter()
            metrics = learner.step()
            seconds += (took := time.perf_counter() - began)
            metrics = _without_samples(metrics, learner, folder)
            folder.log("metrics.jsonl", [{"step": learner.done, "seconds": round(took, 4), **metrics}])
            advance(
                learner.done,
                "  ".join(f"{name} {metrics[name]:.3g}" for name in SHOWN if metrics.get(name) is not None),
            )
            due = time.monotonic() - saved_at >= 60 * options.checkpoint_minutes
            if (stopping := stop.is_set()) or due or learner.done >= learner.steps:
                folder.save_checkpoint(learner.state_dict(), seconds)
                saved_at = time.monotonic()
            if stopping:
                say(f"Saved step {learner.done}. The same command resumes the run.")
                raise KeyboardInterrupt
    return seconds


def _without_samples(metrics: Metrics, learner: Learner, folder: RunFolder) -> Metrics:
    folder.log("samples.jsonl", [{"step": learner.done} | row for row in metrics.pop("samples", ())])
    return metrics


@contextmanager
def _stop_requests() -> Iterator[threading.Event]:
    """Ctrl-C and SIGTERM ask for a checkpoint at the step's end. A second Ctrl-C stops at once."""
    stop = threading.Event()

    def request(number: int, _: object) -> None:
        if stop.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        stop.set()

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, request) for number in numbers}
    try:
        yield stop
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
