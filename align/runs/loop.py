"""The training loop, on which every trainer and agent runs."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeVar

from safetensors import SafetensorError
from torch import Tensor

from align.errors import OverBudget, RewardFailed, RewardInterrupted, UserError
from align.options.shared import LearnerOptions
from align.records import Metrics
from align.runs.checkpoints import FOLDER, Checkpoints, remove_checkpoints
from align.runs.examples import before_and_after, excerpt
from align.runs.folder import RunFolder
from align.runs.identity import is_lifted, limit_passed
from align.runs.signals import stop_requests
from align.runs.trackers import check_installed, tracking
from align.stored.manifest import ADAPTER_ENTRY_POINT, has_own_weights, install
from align.system import processes
from align.system.files import drafting, folder_bytes
from align.system.terminal import progress, say
from align.system.watchdog import watching

SHOWN = ("reward", "kl", "no_signal", "return", "loss", "accuracy")  # the metrics beside the progress bar
REVIEW_SECONDS = 30  # the least time between two reviews, which write the page and print the verdict
REVIEW_COST = 100  # that time is also at least this many times what the last review took
WORTH_TELLING = 5e7  # bytes of a finished run's checkpoint

Kind = TypeVar("Kind", bound=LearnerOptions)
Review = Callable[[Path, Metrics], list[Metrics]]  # from a folder and its summary to the verdict; it writes the page


class Learner(Protocol):
    """All that the loop knows of what it trains.

    Metrics may carry `samples`, which are rows for samples.jsonl, and `stopped`, a reason to end the run now.
    """

    done: int  # steps so far
    steps: int  # steps in all
    eval_every: int
    floor: float  # the starting weights stay the best unless some step has at least this validation score
    facts: Metrics  # about its data, for the summary
    inputs: dict[str, str]  # digests of what it loaded, by a name fit for a message

    @property
    def resolved(self) -> Metrics:
        """What it worked out for the options that ask for a default, so that the run can store it."""

    def step(self) -> Metrics: ...

    def validate(self) -> Metrics:
        """Return metrics on the validation data, or nothing if there is none.

        The best step is the last one whose `score` is the highest so far, or within its own `tolerance` of that.
        """

    def validate_start(self) -> Metrics:
        """Return those metrics for the starting weights, or nothing if they are no longer at hand."""

    def preview(self) -> list[Metrics]:
        """Return a few replies as rows of samples.jsonl, if it writes replies and its steps' metrics have none."""

    def evaluate(self) -> Metrics:
        """Return metrics on the rest of the held-out data, which had no part in picking the best step."""

    def conclude(self) -> Metrics:
        """Return those, with whatever is measured only once. After this, it can neither train nor be saved."""

    def weights(self) -> dict[str, Tensor]: ...
    def load_weights(self, weights: dict[str, Any]) -> None: ...
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any]) -> None: ...
    def export(self, folder: Path) -> None: ...

    def exported_weights(self, folder: Path) -> dict[str, Tensor]:
        """Return the `weights` that an export holds, from its adapter's folder if it has one."""


def validation_is_due(learner: Learner, before: int) -> bool:
    """Whether the last step, which began with `before` steps done, reached a multiple of --eval-every."""
    return learner.done // learner.eval_every > before // learner.eval_every


def run(make_learner: Callable[[Kind], Learner], options: Kind, review: Review) -> Metrics:
    """Train to the end, from the folder's checkpoint if it has one. Returns the summary."""
    folder = RunFolder(options)
    if folder.is_finished():
        say(f"{folder.path} holds this run, finished. --restart runs it again.")
        if not options.keep_checkpoint:
            processes.on_main(remove_checkpoints)(folder.path)
        return folder.summary
    check_installed(options)
    options = options.model_copy(update=folder.resolved())
    if (lowered := folder.saved_micro_tokens()) is not None:
        given = getattr(options, "micro_tokens", None) or lowered
        options = options.model_copy(update={"micro_tokens": min(given, lowered)})
    try:
        _run(make_learner(options), folder, options, review)  # all bad input is refused before anything is written
    except OverBudget as error:
        folder.save_micro_tokens(error.tokens)
        raise
    folder.forget_micro_tokens()
    return folder.summary


def _run(learner: Learner, folder: RunFolder, options: LearnerOptions, review: Review) -> None:
    plan = {"planned_steps": learner.steps, "first_planned": folder.summary.get("first_planned", learner.steps)}
    if "start" in folder.summary:
        plan["start"] = folder.summary["start"]
    # An earlier release may have made other tokens of the data, and a mended function gives other rewards.
    scores_may_differ = "model" in folder.recipe and (
        "migrated_from" in folder.summary or folder.summary.get("to_mend")
    )

    def allow_mending(allowed: bool) -> None:
        """Note whether the run may resume with a changed reward function, as it may after one failed or hung."""
        folder.report(to_mend=["the content of --reward", "the content of --judge"] if allowed else [])

    with folder.claimed(learner.inputs, learner.resolved, data=learner.facts, **plan):
        try:
            loop = _Loop(learner, folder, options, review)
            with watching(learner, allow_mending):
                if learner.done == 0 or scores_may_differ:
                    loop.validate_start()
                if scores_may_differ:
                    loop.rescore_best()
                loop.train()
                loop.finish()
        except BaseException as error:
            if isinstance(error, RewardFailed) or isinstance(error.__cause__, RewardInterrupted):
                allow_mending(True)
            if processes.is_main():
                folder.summary |= folder.ending(error)
                folder.summary["verdict"] = review(folder.path, folder.summary)  # `claimed` writes the summary
            raise


def _on_any_process(*conditions: bool) -> list[bool]:
    """Whether each condition holds on any process. Their clocks and signals differ, but they must act together."""
    return [any(answers) for answers in zip(*processes.gather(conditions), strict=True)]


class _Loop:
    def __init__(self, learner: Learner, folder: RunFolder, options: LearnerOptions, review: Review) -> None:
        self.learner = learner
        self.folder = folder
        self.options = options
        self.review = processes.on_main(review)
        self.checkpoints = Checkpoints(folder.path)
        state, self.progress = self.checkpoints.load()
        folder.trim_logs(self.progress.logs)
        if is_lifted(self.progress.stopped, folder.recipe):
            self._forget_early_stop()
        if state is not None:
            learner.load_state_dict(state)
            say(f"Resuming {folder.path} from step {learner.done}.")
            self._recover_best()
        elif learner.floor > -math.inf:
            self._keep_as_best(learner.floor)
        self._told: set[str] = set()  # the codes of the findings in the last verdict
        self._unshown: list[Metrics] = []  # replies from the latest validation, which the next review prints

    def _recover_best(self) -> None:
        """A finished run has its best weights only in its model, which an extension will replace."""
        best = self.progress.best_step
        if best is None or best == self.learner.done or self.checkpoints.has_best(best):
            return
        exported = self.folder.path / ("adapter" if getattr(self.options, "lora_rank", None) else "model")
        if processes.on_main(has_own_weights)(exported):
            self.checkpoints.restore_best(best, partial(self.learner.exported_weights, exported))
        else:
            say(f"{exported} no longer holds the weights of step {best}, so the best step will be a later one.")
            self.progress.best_step, self.progress.best_score = None, -math.inf

    def _forget_early_stop(self) -> None:
        """Forget why the run stopped. A step that was the best for reaching its goal now scores just that goal."""
        if self.progress.best_score == math.inf:
            _, self.progress.best_score = limit_passed(str(self.progress.stopped))
        self.progress.stopped = None

    def validate_start(self) -> None:
        """Put the starting weights' validation metrics in the summary, where the held-out curves begin."""
        metrics = self.learner.validate_start()
        if start := {f"eval_{name}": value for name, value in metrics.items() if name not in ("score", "tolerance")}:
            processes.on_main(self.folder.report)(start=start)

    def rescore_best(self) -> None:
        """Validate the best step again, so that later steps are compared with a score on the same terms."""
        learner, progress = self.learner, self.progress
        if progress.best_step is None or learner.done == 0:
            return
        if progress.best_step == 0:
            progress.best_score = learner.floor
        elif progress.best_step == learner.done:
            progress.best_score = learner.validate().get("score", -math.inf)
        else:
            learner.load_weights(self.checkpoints.load_best(progress.best_step))
            progress.best_score = learner.validate().get("score", -math.inf)
            state, _ = self.checkpoints.load()
            assert state is not None
            learner.load_state_dict(state)
        self._save()

    @property
    def ended(self) -> bool:
        return self.learner.done >= self.learner.steps or self.progress.stopped is not None

    def train(self) -> None:
        learner = self.learner
        options = self.options
        save_at = time.monotonic() + 60 * options.checkpoint_minutes
        review_at = 0.0
        with (
            tracking(options) as track,
            stop_requests() as stop,
            progress(options.command, learner.steps, learner.done) as advance,
        ):
            while not self.ended or self.progress.unlogged is not None:
                metrics = self._step_or_save()
                track(learner.done, metrics)
                shown = (f"{name} {metrics[name]:.3g}" for name in SHOWN if metrics.get(name) is not None)
                advance(learner.done, "  ".join(shown))
                now = time.monotonic()
                stopping, saving, reviewing = _on_any_process(stop.is_set(), now >= save_at, now >= review_at)
                if stopping or saving or self.ended:
                    self._save()
                    save_at = time.monotonic() + 60 * options.checkpoint_minutes
                if stopping:
                    say(f"Saved step {learner.done}. The same command resumes the run.")
                    raise KeyboardInterrupt
                if reviewing and not self.ended:
                    began = time.monotonic()
                    self._review_live()
                    took = time.monotonic() - began
                    review_at = began + max(REVIEW_SECONDS, REVIEW_COST * took)

    def _save(self) -> None:
        with self._overhead():
            self.progress.logs = self.folder.log_sizes()
            self.checkpoints.save(self.learner.state_dict(), self.progress)

    def _step_or_save(self) -> Metrics:
        """Take a step. If a reward function fails or is interrupted, save a checkpoint before the run stops."""
        try:
            return self._step()
        except RewardInterrupted as error:
            self._save()
            say(f"{error}\nSaved step {self.learner.done}. The same command resumes the run, mended or not.")
            raise KeyboardInterrupt from error
        except RewardFailed as error:
            self._save()
            message = f"{error}\nStep {self.learner.done} is saved. Mend the function, and resume."
            raise RewardFailed(message) from error

    def _step(self) -> Metrics:
        """Take a step, validate if that is due, and log. After a failed validation, only that is done again."""
        before = self.learner.done
        if self.progress.best_step == before:  # until now, the learner itself has held the best weights
            with self._overhead():
                self.checkpoints.save_best(self.learner.weights(), before)
        metrics = self.progress.unlogged or self._timed_step()
        if self.progress.unlogged or self.ended or validation_is_due(self.learner, before):
            self.progress.unlogged = metrics  # a checkpoint keeps them, should the validation fail
            metrics = metrics | self._validate()
            self.progress.unlogged = None
            if not self.ended:
                self._unshown = metrics["samples"] = metrics.get("samples") or self.learner.preview()
        self._log_samples(metrics)
        self.folder.log("metrics.jsonl", [metrics])
        return metrics

    def _timed_step(self) -> Metrics:
        began = time.perf_counter()
        metrics = self.learner.step()
        seconds = time.perf_counter() - began
        self.progress.seconds += seconds
        self.progress.stopped = metrics.pop("stopped", None)
        return {"step": self.learner.done, "seconds": round(seconds, 4), **metrics}

    def _validate(self) -> Metrics:
        metrics = self.learner.validate()
        self.progress.stopped = metrics.pop("stopped", self.progress.stopped)
        if metrics:
            score = metrics.pop("score")
            tolerance = metrics.pop("tolerance", 0.0)
            if score >= self.progress.best_score - tolerance:
                self._keep_as_best(max(score, self.progress.best_score))
        return {f"eval_{name}": value for name, value in metrics.items()}

    def _keep_as_best(self, score: float) -> None:
        self.progress.best_step = self.learner.done
        self.progress.best_score = score

    def _log_samples(self, metrics: Metrics) -> None:
        self.folder.log("samples.jsonl", [{"step": self.learner.done} | row for row in metrics.pop("samples", ())])

    def _review_live(self) -> None:
        """Refresh the page, and print the replies and findings that are new."""
        with self._overhead():
            verdict = self.review(self.folder.path, self.folder.summary)
        if self._unshown:
            say("Some of the latest replies:")
        for row in self._unshown:
            say(f"> {excerpt(row['prompt'])}\n  {excerpt(row['response'])}")
        self._unshown = []
        for finding in verdict:
            if finding["code"] not in self._told and finding["code"] != "too early":
                say(f"Step {self.learner.done}: {finding['text']}")
        self._told = {finding["code"] for finding in verdict}

    def finish(self) -> None:
        """Export the best step's weights, evaluate them, and write the summary."""
        learner = self.learner
        folder = self.folder
        best = learner.done if self.progress.best_step is None else self.progress.best_step
        with self._overhead():
            if best != learner.done:
                learner.load_weights(self.checkpoints.load_best(best))
            self._export()
        if best == 0:
            say("Every step that was evaluated is far worse than the start, so model/ holds the starting weights.")
        results = learner.conclude()
        examples = before_and_after(results.get("samples", ()))
        self._log_samples(results)
        summary = {"status": "finished", "steps": learner.done, "best_step": best, "stopped": self.progress.stopped}
        summary |= {"train_seconds": round(self.progress.seconds, 3), "eval": results}
        if examples:
            summary["examples"] = examples
        with self._overhead():
            summary["verdict"] = self.review(folder.path, folder.summary | summary)
        processes.on_main(folder.report)(**summary, overhead_seconds=round(self.progress.overhead, 3))
        folder.summary = processes.gather(folder.summary)[0]
        self._free_the_disk()

    def _free_the_disk(self) -> None:
        self.checkpoints.forget_best()
        if not self.options.keep_checkpoint:
            processes.on_main(remove_checkpoints)(self.folder.path)
        elif (size := folder_bytes(kept := self.folder.path / FOLDER)) >= WORTH_TELLING:
            say(
                f"{kept} ({size / 1e9:.1f} GB) is kept only so that the run can be extended. "
                "To do without, delete it, or add --no-keep-checkpoint."
            )

    def _export(self) -> None:
        model = self.folder.path / "model"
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
                install(draft / "adapter", self.folder.path / "adapter")
            is_adapter_alone = (draft / ADAPTER_ENTRY_POINT).exists()
            install(draft, self.folder.path / "adapter" if is_adapter_alone else model)

    @contextmanager
    def _overhead(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.progress.overhead += time.perf_counter() - began
