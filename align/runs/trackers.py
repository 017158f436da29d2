"""TensorBoard, Weights & Biases and MLflow, through Accelerate's trackers."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from align.errors import UserError, first_line
from align.options import as_recipe
from align.options.shared import LearnerOptions
from align.records import Metrics
from align.system import processes
from align.system.terminal import say

PROJECT = "align"


def check_installed(options: LearnerOptions) -> None:
    """Refuse a tracker whose package is missing. Accelerate would drop it without a word."""
    for name in options.track:
        spec = find_spec(name)
        if spec is None or not spec.origin:  # a mere folder of that name has no origin
            raise UserError(f"--track {name} needs its package: pip install {name}")


@contextmanager
def tracking(options: LearnerOptions) -> Iterator[Callable[[int, Metrics], None]]:
    """Yields the function that sends a step's numbers to every tracker."""
    trackers: list[Any] = []
    failed = set()

    def attempt(tracker: Any, method: str, *arguments: Any) -> None:
        """Call a tracker. A failure is reported once and does not stop the run, as its server may just be down."""
        try:
            getattr(tracker, method)(*arguments)
        except Exception as error:
            if tracker.name not in failed:
                failed.add(tracker.name)
                say(f"--track {tracker.name} failed, and the run goes on: {first_line(error)}")

    with ExitStack() as started:
        for name in dict.fromkeys(options.track if processes.is_main() else ()):
            try:
                tracker = _start(name, options.out)
                started.callback(attempt, tracker, "finish")
                recipe = as_recipe(options)
                as_text = {key: str(value) for key, value in recipe.items()}
                tracker.store_init_configuration(as_text | _numbers(recipe))
            except Exception as error:
                raise UserError(f"--track {name} did not start: {first_line(error)}") from error
            trackers.append(tracker)

        def log(step: int, metrics: Metrics) -> None:
            for tracker in trackers:
                attempt(tracker, "log", _numbers(metrics), step)

        yield log


def _start(name: str, out: Path) -> Any:
    """Start Accelerate's tracker of this name, for the run in `out`."""
    import accelerate.tracking

    accelerate.PartialState()  # its trackers ask this which process they are in
    kind = accelerate.tracking.LOGGER_TYPE_TO_CLASS[name]
    if name == "tensorboard":
        tracker = kind("tensorboard", logging_dir=out)
    elif name == "wandb":
        tracker = kind(PROJECT, name=out.name)
    else:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")  # it would report its use to its makers
        tracker = kind(PROJECT, run_name=out.name)
    tracker.start()
    return tracker


def _numbers(values: Metrics) -> Metrics:
    return {name: value for name, value in values.items() if isinstance(value, int | float)}
