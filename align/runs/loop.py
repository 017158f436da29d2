"""The one loop. Every trainer and agent runs on it."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol, TypeVar

from safetensors import SafetensorError
from torch import Tensor

from align.errors import OverBudget, RewardFailed, RewardInterrupted, UserError
from align.options.shared import LearnerOptions
from align.records import Metrics
from align.runs.checkpoints import Checkpoints
from align.runs.folder import RunFolder
from align.runs.identity import is_lifted, limit_passed
from align.runs.signals import stop_requests
from align.runs.trackers import check_installed, tracking
from align.stored.manifest import install
from align.system import processes
from align.system.files import drafting
from align.system.terminal import progress, say
from align.system.watchdog import watching

SHOWN = ("reward", "kl", "return", "loss", "accuracy")
REVIEW_SECONDS, REVIEW_COST = 30, 100  # the least time between two looks at a run: in seconds, and in looks

Kind = TypeVar("Kind", bound=LearnerOptions)
Review = Callable[[Path, Metrics], list[Metrics]]  # from a folder and its summary to the verdict; it writes the page


class Learner(Protocol):
    """All that the loop knows of what it trains.

    Metrics may carry `samples`, which are rows for samples.jsonl, and `stopped`, a reason to end the run now.
    """

    done: int  # steps so far
    steps: int  # steps in all
    eval_every: int
    floor: float  # with no step that scores this, the starting weights are the best
    facts: Metrics  # about its data, for the summary
    inputs: dict[str, str]  # digests of what it loaded, by a name fit for a message

    @property
    def resolved(self) -> Metrics:
        """What it worked out for the options that ask for a default, so that the run can store it."""

    def step(self) -> Metrics: ...

    def validate(self) -> Metrics:
        """On the held-out data that picks the best step. It may be empty.

        That is the last step whose `score` is the highest so far, or within its own `tolerance` of that.
        """

    def evaluate(self) -> Metrics:
        """On the rest of the held-out data."""

    def weights(self) -> dict[str, Tensor]: ...
    def load_weights(self, weights: dict[str, Tensor]) -> None: ...
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any]) -> None: ...
    def export(self, folder: Path) -> None: ...


def validation_is_due(learner: Learner, before: int) -> bool:
    """After a step that began at this count."""
    return learner.done // learner.eval_every > before // learner.eval_every


def run(make_learner: Callable[[Kind], Learner], options: Kind, review: Review) -> Metrics:
    """Train to the end, from the folder's checkpoint if it has one. Returns the summary."""
    folder = RunFolder(options)
    if folder.is_finished():
        say(f"{folder.path} holds this run, finished. --restart runs it again.")
        return folder.summary
    check_installed(options)
    options = options.model_copy(update=folder.resolved())
    if (tokens := folder.budget()) is not None:
        options = options.model_copy(
            update={"micro_tokens": min(tokens, getattr(options, "micro_tokens", 0) or tokens)}
        )
    try:
        _run(make_learner(options), folder, options, review)  # all bad input is refused before anything is written
    except OverBudget as error:
        folder.leave_budget(error.tokens)
        raise
    folder.forget_budget()
    return folder.summary


def _run(learner: Learner, folder: RunFolder, options: LearnerOptions, review: Review) -> None:
    plan = {"planned_steps": learner.steps, "first_planned": folder.summary.get("first_planned", learner.steps)}

    def allow_mending(allowed: bool) -> None:
        folder.report(to_mend=["the content of --reward", "the content of --judge"] if allowed else [])

    with folder.claimed(learner.inputs, learner.resolved, data=learner.facts, **plan):
        try:
            loop = _Loop(learner, folder, options, review)
            with watching(learner, allow_mending):
                loop.train()
                loop.finish()
        except BaseException as error:
            if isinstance(error, RewardFailed) or isinstance(error.__cause__, RewardInterrupted):
                allow_mending(True)
            if processes.is_main():
                review(folder.path, folder.summary | {"status": "stopped"})
            raise


class _Loop:
    def __init__(self, learner: Learner, folder: RunFolder, options: LearnerOptions, review: Review) -> None:
        self.learner, self.folder, self.options, self.review = learner, folder, options, processes.on_main(review)
        self.checkpoints = Checkpoints(folder.path / "checkpoints")
        state, self.progress = self.checkpoints.load()
        folder.trim_logs(self.progress.logs)
        if is_lifted(self.progress.stopped, folder.recipe):
            self._go_on()
        if state is not None:
            learner.load_state_dict(state)
            say(f"Resuming {folder.path} from step {learner.done}.")
        elif learner.floor > -math.inf:
            self._keep_as_best(learner.floor)
        self._told: set[str] = set()

    def _go_on(self) -> None:
        """Forget why the run stopped. A step that was the best for reaching its goal now scores just that goal."""
        if self.progress.best_score == math.inf:
            _, self.progress.best_score = limit_passed(str(self.progress.stopped))
        self.progress.stopped = None

    @property
    def over(self) -> bool:
        return self.learner.done >= self.learner.steps or self.progress.stopped is not None

    def train(self) -> None:
        learner, options = self.learner, self.options
        save_at, review_at = time.monotonic() + 60 * options.checkpoint_minutes, 0.0
        with (
            tracking(options) as track,
            stop_requests() as stop,
            progress(options.command, learner.steps, learner.done) as advance,
        ):
            while not self.over or self.progress.unlogged is not None:
                try:
                    metrics = self._step()
                except RewardInterrupted as error:
                    self._save()
                    say(f"{error}\nSaved step {learner.done}. The same command resumes the run, mended or not.")
                    raise KeyboardInterrupt from error
                except RewardFailed as error:
                    self._save()
                    raise RewardFailed(
                        f"{error}\nStep {learner.done} is saved. Mend the function, and resume."
                    ) from error
                track(learner.done, metrics)
                shown = (f"{name} {metrics[name]:.3g}" for name in SHOWN if metrics.get(name) is not None)
                advance(learner.done, "  ".join(shown))
                due = stop.is_set(), (now := time.monotonic()) >= save_at, now >= review_at
                stopping, saving, reviewing = map(any, zip(*processes.gather(due), strict=True))  # clocks differ
                if stopping or saving or self.over:
                    self._save()
                    save_at = time.monotonic() + 60 * options.checkpoint_minutes
                if stopping:
                    say(f"Saved step {learner.done}. The same command resumes the run.")
                    raise KeyboardInterrupt
                if reviewing and not self.over:
                    now = time.monotonic()
                    self._review_live()
                    review_at = now + max(REVIEW_SECONDS, REVIEW_COST * (time.monotonic() - now))

    def _save(self) -> None:
        with self._overhead():
            self.progress.logs = self.folder.log_sizes()
            self.checkpoints.save(self.learner.state_dict(), self.progress)

    def _step(self) -> Metrics:
        learner, before, began = self.learner, self.learner.done, time.perf_counter()
        if (metrics := self.progress.unlogged) is None:
            metrics = learner.step()
            self.progress.seconds += (took := time.perf_counter() - began)
            self.progress.stopped = metrics.pop("stopped", None)
            metrics = {"step": learner.done, "seconds": round(took, 4), **metrics}
        if self.progress.unlogged or self.over or validation_is_due(learner, before):
            self.progress.unlogged = metrics
            metrics, self.progress.unlogged = metrics | self._validate(), None
        self._log_samples(metrics)
        self.folder.log("metrics.jsonl", [metrics])
        return metrics

    def _validate(self) -> Metrics:
        found = self.learner.validate()
        self.progress.stopped = found.pop("stopped", self.progress.stopped)
        if found and (score := found.pop("score")) >= self.progress.best_score - found.pop("tolerance", 0.0):
            self._keep_as_best(max(score, self.progress.best_score))
        return {f"eval_{name}": value for name, value in found.items()}

    def _keep_as_best(self, score: float) -> None:
        self.progress.best_step, self.progress.best_score = self.learner.done, score
        with self._overhead():
            self.checkpoints.save_best(self.learner.weights(), self.learner.done)

    def _log_samples(self, metrics: Metrics) -> None:
        self.folder.log("samples.jsonl", [{"step": self.learner.done} | row for row in metrics.pop("samples", ())])

    def _review_live(self) -> None:
        with self._overhead():
            verdict = self.review(self.folder.path, self.folder.summary)
        for finding in verdict:
            if finding["code"] not in self._told and finding["code"] != "too early":
                say(f"Step {self.learner.done}: {finding['text']}")
        self._told = {finding["code"] for finding in verdict}

    def finish(self) -> None:
        learner, folder = self.learner, self.folder
        best = learner.done if self.progress.best_step is None else self.progress.best_step
        with self._overhead():
            if best != learner.done:
                learner.load_weights(self.checkpoints.load_best(best))
            self._export()
        if best == 0:
            say("Every step that was evaluated is far worse than the start, so model/ holds the starting weights.")
        results = learner.evaluate()
        self._log_samples(results)
        summary = {"status": "finished", "steps": learner.done, "best_step": best, "stopped": self.progress.stopped}
        summary |= {"train_seconds": round(self.progress.seconds, 3), "eval": results}
        with self._overhead():
            summary["verdict"] = self.review(folder.path, folder.summary | summary)
        processes.on_main(folder.report)(**summary, overhead_seconds=round(self.progress.overhead, 3))
        folder.summary = processes.gather(folder.summary)[0]

    def _export(self) -> None:
        model, adapter = self.folder.path / "model", self.folder.path / "adapter"
        if not processes.is_main():
            self.learner.export(model)  # it writes nothing, but holds some of the weights
            return
        with drafting(model) as draft:
            draft.mkdir()
            try:
                self.learner.export(draft)
            except SafetensorError as error:
                raise UserError(f"{model} cannot be written: {error}") from error
            if (draft / "adapter").exists():
                install(draft / "adapter", adapter)
            install(draft, model)

    @contextmanager
    def _overhead(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.progress.overhead += time.perf_counter() - began
