"""Whether a run on demonstrations or on pairs is learning."""

import math
from collections.abc import Iterator

from align.report.numbers import from_to
from align.report.run import Run
from align.report.verdict.findings import Finding, learning, not_learning, not_learning_or_too_early, worse
from align.report.verdict.replies import unchanged
from align.report.verdict.trends import SURE, SURE_LIVE, late_mean, trend, z_score

FITTED_LOSS = 0.01  # nats, a token or a pair
TRAIN_MORE = "Raise --learning-rate or --steps."
TRAIN_LESS = "Lower --learning-rate or --steps."
CHECK_LABELS = "Look at the labels with align data, or raise --steps or --learning-rate."


def imitation_progress(run: Run) -> Finding:
    results = run.results
    if "loss_before" not in results:
        return _progress_in_training(run, TRAIN_MORE)
    before, after = results["loss_before"], results["loss"]
    change = from_to(before, after)
    if max(before, after) < FITTED_LOSS:
        return _fitted(f"the held-out loss was only {before:.2g} at the start")
    error = results.get("loss_gain_error")  # one example gives none, and nor did 0.1.0
    z = (
        math.copysign(math.inf, before - after)
        if error is None
        else z_score(before - after, error, results["examples"])
    )
    if z > SURE:
        fell = f"the held-out loss fell {change}"
        return unchanged(run, TRAIN_MORE, despite=fell) or learning(f"{fell}.")
    if z < -SURE:
        return worse(f"the held-out loss rose {change}. {TRAIN_LESS}")
    evidence = f"the held-out loss went {change}, which is no sure gain on {results['examples']:,} examples"
    return _no_sure_gain(run, evidence, TRAIN_MORE if after <= before else TRAIN_LESS)


def preference_progress(run: Run) -> Finding:
    results = run.results
    if results.get("loss_gain_error") is not None:
        return _reference_free_progress(run)
    if "loss_gain" in results or not results.get("accuracy_interval"):
        return _progress_in_training(run, CHECK_LABELS)
    evidence = f"held-out accuracy is {results['accuracy']:.0%}"
    lowest, highest = results["accuracy_interval"]
    if lowest > 0.5:
        return _unchanged_by_pairs(run, evidence) or learning(f"{evidence}, surely above chance.")
    if highest < 0.5:
        return worse(f"{evidence}, surely below chance. Look at the labels with align data, or lower --learning-rate.")
    return _no_sure_gain(run, f"{evidence}, which could be chance on {results['pairs']:,} pairs", CHECK_LABELS)


def _reference_free_progress(run: Run) -> Finding:
    """The starting model may have been above chance already, so only a gain on it counts."""
    results = run.results
    evidence = f"the held-out loss went {from_to(results['loss'] + results['loss_gain'], results['loss'])}"
    if results["accuracy"] is not None:
        evidence += f", and accuracy from {results['accuracy_before']:.0%} to {results['accuracy']:.0%}"
    z = z_score(results["loss_gain"], results["loss_gain_error"], results["pairs"])
    if z > SURE:
        return _unchanged_by_pairs(run, evidence) or learning(f"{evidence}.")
    if z < -SURE:
        return worse(f"{evidence}. {TRAIN_LESS}")
    return _no_sure_gain(run, f"{evidence}, which is no sure gain", CHECK_LABELS)


def _unchanged_by_pairs(run: Run, despite: str) -> Finding | None:
    """Pairs can be put in order by a shift too small to show, above all if the model would write neither reply."""
    first = "Lower --beta" if _is_fitted(run) else TRAIN_MORE.rstrip(".")
    return unchanged(run, f"{first}, or begin with align sft on the same data.", despite)


def _no_sure_gain(run: Run, evidence: str, advice: str) -> Finding:
    if _is_fitted(run):
        return _fitted(f"{_training_loss(run)}, and {evidence}")
    return unchanged(run, TRAIN_MORE) or not_learning_or_too_early(run, "loss", f"{evidence}. {advice}")


def _progress_in_training(run: Run, advice: str) -> Finding:
    """Judge by the curves, for a run that is still going or has nothing held out."""
    loss = trend(run, "loss")
    start, validated = run.summary.get("start", {}), run.values("eval_loss")
    if validated and start.get("eval_loss") is not None and validated[-1] > start["eval_loss"]:
        evidence = f"the validation loss has gone {from_to(start['eval_loss'], validated[-1])}"
        errors = [start["eval_loss_error"] or 0.0, *run.values("eval_loss_error")[-1:]]
        if any(errors) and validated[-1] - start["eval_loss"] > SURE_LIVE * math.hypot(*errors):
            return worse(f"{evidence}. {TRAIN_LESS}")
        if loss.has_fallen:
            return not_learning(f"the training loss has fallen, but {evidence}. It may be memorising: add to --data.")
    if loss.has_fallen:
        fell = f"the training loss has fallen {from_to(loss.early, loss.late)}"
        return unchanged(run, TRAIN_MORE, despite=fell) or learning(f"{fell}.")
    if _is_fitted(run):
        return _fitted(_training_loss(run))
    if _validation_has_fallen(run):  # on noisy labels, a batch's loss shows it far later
        return learning(f"the validation loss has fallen {from_to(start['eval_loss'], validated[-1])}.")
    if loss.has_risen:
        return worse(f"the training loss has risen {from_to(loss.early, loss.late)}. Lower --learning-rate.")
    return _no_sure_gain(run, "the training loss has not fallen by more than its noise", advice)


def _validation_has_fallen(run: Run) -> bool:
    """Whether it has at some step been surely below the start's, and is still below it."""
    start = run.summary.get("start", {})
    losses, errors = run.values("eval_loss"), run.values("eval_loss_error")
    if not losses or len(errors) != len(losses) or start.get("eval_loss_error") is None:
        return False
    gains = [start["eval_loss"] - loss for loss in losses]
    noise = [math.hypot(start["eval_loss_error"], error) for error in errors]
    return gains[-1] > 0 and any(gain > SURE_LIVE * each for gain, each in zip(gains, noise, strict=True))


def remarks(run: Run) -> Iterator[Finding]:
    """With no held-out figure to go by, a loss near zero is worth knowing however it came about."""
    if "loss" not in run.results and _is_fitted(run):
        yield _fitted(_training_loss(run))


def _is_fitted(run: Run) -> bool:
    """A user's loss on pairs may have any scale, so the pairs must also be in order."""
    if not run.values("loss"):
        return False
    is_in_order = not run.values("accuracy") or late_mean(run, "accuracy") > 0.99
    return 0 <= late_mean(run, "loss") < FITTED_LOSS and is_in_order


def _training_loss(run: Run) -> str:
    return f"the training loss is {late_mean(run, 'loss'):.2g}"


def _fitted(evidence: str) -> Finding:
    advice = "More steps or a higher rate will teach it little. Add more or harder examples to --data."
    return Finding("fitted", f"The data is already fitted: {evidence}. {advice}", "warning")


def preference_for_length(run: Run) -> Iterator[Finding]:
    if run.results.get("shorter_wins_pairs", 0) < 20:
        return
    accuracy = run.results["shorter_wins_accuracy"]
    if accuracy < 0.3:
        yield Finding(
            "length",
            f"The reward is explained by length: where the shorter reply wins, it is right {accuracy:.0%} "
            "of the time. Add such pairs to --data, or raise --steps.",
        )
