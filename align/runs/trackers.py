"""TensorBoard, Weights & Biases and MLflow, through Accelerate's trackers."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import Any

from align.errors import UserError, first_line
from align.options import as_recipe
from align.options.shared import LearnerOptions
from align.records import Metrics
from align.system import processes
from align.system.terminal import say

PROJECT = "align"


def check_installed(options: LearnerOptions) -> None:
    """Accelerate would drop a missing one without a word."""
    for name in options.track:
        if find_spec(name) is None or not find_spec(name).origin:  # type: ignore[union-attr]
            raise UserError(f"--track {name} needs its package: pip install {name}")


@contextmanager
def tracking(options: LearnerOptions) -> Iterator[Callable[[int, Metrics], None]]:
    """Yields the function that sends a step's numbers to every tracker."""
    trackers: list[Any] = []
    failed = set()

    def attempt(tracker: Any, method: str, *arguments: Any) -> None:
        """A server that is down is not worth a run."""
        try:
            getattr(tracker, method)(*arguments)
        except Exception as error:
            if tracker.name not in failed:
                failed.add(tracker.name)
                say(f"--track {tracker.name} failed, and the run goes on: {first_line(error)}")

    with ExitStack() as started:
        for name in dict.fromkeys(options.track if processes.is_main() else ()):
            import accelerate.tracking

            accelerate.PartialState()  # its trackers ask this which process they are in
            if name == "mlflow":
                os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")  # it would report its use to its makers
            arguments: dict[str, tuple[str, Metrics]] = {
                "tensorboard": ("tensorboard", {"logging_dir": options.out}),
                "wandb": (PROJECT, {"name": options.out.name}),
                "mlflow": (PROJECT, {"run_name": options.out.name}),
            }
            first, keywords = arguments[name]
            try:
                tracker = accelerate.tracking.LOGGER_TYPE_TO_CLASS[name](first, **keywords)
                tracker.start()
                started.callback(attempt, tracker, "finish")
                recipe = as_recipe(options).items()
                tracker.store_init_configuration({k: v if isinstance(v, int | float) else str(v) for k, v in recipe})
            except Exception as error:
                raise UserError(f"--track {name} did not start: {first_line(error)}") from error
            trackers.append(tracker)

        def log(step: int, metrics: Metrics) -> None:
            for each in trackers:
                attempt(
                    each,
                    "log",
                    {name: value for name, value in metrics.items() if isinstance(value, int | float)},
                    step,
                )

        yield log
