"""Whether a run is working, in plain words, with the setting to change.

Early and late are the first and last quarter of the steps so far. A change counts when it is twice its standard error.
"""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean, variance

from align.options.training import kl_per_token
from align.records import Metrics
from align.report.run import Run

FEWEST_STEPS = 8  # before anything is said of a trend
RUNAWAY_KL = 1.0  # nats a token

Finding = tuple[str, str]  # a code, and the words


def verdict(run: Run) -> list[Metrics]:
    """A run that gains by a fault is not said to be learning, and one that has blown up gets only that advice."""
    kind = run.options["command"]
    find_alarms, find_trend = {
        "reward": (_pair_alarms, _pair_trend),
        "dpo": (_pair_alarms, _pair_trend),
        "sft": (_none, _imitation_trend),
        "agent": (_none, _agent_trend),
    }.get(kind, (_policy_alarms, _policy_trend))
    alarms, trend = list(find_alarms(run)), find_trend(run)
    explained = any(code in ("kl", "entropy") for code, _ in alarms)
    findings = [*alarms, *[trend] * (not alarms or (trend[0] == "not learning" and not explained))]
    return [{"code": code, "alarm": code not in ("learning", "too early"), "text": text} for code, text in findings]


def _none(run: Run) -> Iterator[Finding]:
    yield from ()


def _ends(values: Sequence[float], share: float = 0.25) -> tuple[Sequence[float], Sequence[float]]:
    count = max(2, round(len(values) * share))
    return values[:count], values[-count:]


def _late(run: Run, name: str) -> float:
    return fmean(_ends(run.values(name))[1])


def _rise(values: Sequence[float], share: float = 0.25) -> tuple[float, float, bool]:
    """The early mean, the late mean, and whether it has surely risen."""
    early, late = _ends(values, share)
    error = math.sqrt((variance(early) + variance(late)) / len(early))
    return fmean(early), fmean(late), fmean(late) - fmean(early) > 2 * error


def _undecided(run: Run, name: str, advice: str) -> Finding:
    """A run that has not yet risen gets half of its steps to do so."""
    done = max(run.values("step"), default=0)
    if len(run.values(name)) < FEWEST_STEPS or not (run.finished or 2 * done >= run.summary["planned_steps"]):
        return "too early", "There are too few steps to say whether it is learning."
    return "not learning", f"Not learning: {advice}"


def _policy_trend(run: Run) -> Finding:
    results, rewards = run.results, run.values("reward")
    if len(rewards) > 1 and not any(run.values("reward_spread")) and len(set(rewards)) == 1:
        return (
            "not learning",
            f"Not learning: every reply gets the reward {rewards[0]:g}, so none is better. Check --reward.",
        )
    if results.get("gain_error") is not None:
        before, after = results["reward_before"], results["reward_after"]
        if after - before > 2 * results["gain_error"]:
            return "learning", f"Learning: held-out reward rose from {before:.3g} to {after:.3g}."
        figures = f"held-out reward went from {before:.3g} to {after:.3g}, which is no sure gain."
    elif len(rewards) >= FEWEST_STEPS and (trend := _rise(rewards))[2]:
        return "learning", f"Learning: the reward has risen from {trend[0]:.3g} to {trend[1]:.3g}."
    else:
        figures = "the reward has not risen by more than its noise."
    barely_moved = not rewards or _late(run, "kl") < 1
    fix = (
        "The model has barely moved: raise --learning-rate or --steps."
        if barely_moved
        else "Raise --batch-size, or check --reward."
    )
    return _undecided(run, "reward", f"{figures} {fix}")


def _policy_alarms(run: Run) -> Iterator[Finding]:
    if not run.values("kl"):
        return
    kl, length = _late(run, "kl"), _late(run, "length")
    stopped = f" The run stopped because {run.summary['stopped']}." if run.summary.get("stopped") else ""
    if stopped:  # the last step is the one that counts
        kl, length = run.values("kl")[-1], run.values("length")[-1]
    distance = f"replies are {kl:.3g} nats from the starting model, or {kl / length:.2g} a token."
    if kl_per_token(kl, length) > RUNAWAY_KL:
        yield "kl", f"The KL is running away: {distance}{stopped} Raise --beta, or lower --learning-rate."
    elif stopped:
        yield "kl", f"The KL budget is spent: {distance}{stopped}"
    early, late = run.values("entropy")[0], _late(run, "entropy")
    settled = _mostly_passes(run) and kl < length  # on the right answer, in words that the starting model had
    if late < 0.4 * early and early - late > 0.3 and not settled:
        yield (
            "entropy",
            f"Entropy is collapsing, from {early:.2f} to {late:.2f} nats a token, so replies are growing alike. "
            "Raise --beta or --entropy-coef.",
        )
    if run.summary["data"]["chat"] and len(run.values("kl")) > 1 and (cut := _late(run, "cut_off")) > 0.6:
        yield (
            "cut off",
            f"{cut:.0%} of replies are cut off at {run.options['max_new_tokens']} tokens. Raise --max-new-tokens.",
        )
    explained = run.values("explained_variance")
    if len(explained) >= 30 and any(run.values("reward_spread")) and fmean(explained[len(explained) // 2 :]) < 0.01:
        yield (
            "critic",
            "The critic explains none of the returns, so advantages are noise. Set --lam 1, or raise --batch-size.",
        )
    yield from _length(run)
    yield from _second_judge(run)


def _mostly_passes(run: Run) -> bool:
    """Rewards that are all 0 or 1 have a variance of p(1 - p)."""
    steps = zip(run.values("reward"), run.values("reward_spread"), strict=True)
    return all(math.isclose(spread**2, p * (1 - p), abs_tol=1e-6) for p, spread in steps) and _late(run, "reward") > 0.5


def _length(run: Run) -> Iterator[Finding]:
    advice = "If that is not what you want, mend --reward, or train it on pairs of like length."
    correlations, results = run.values("length_correlation"), run.results
    controlled = results.get("length_controlled_win_rate")
    replies = len(correlations) * run.options["batch_size"] * run.options["group_size"]
    if replies >= 48 and abs(correlation := fmean(correlations)) > 0.8:
        yield "length", f"The reward is explained by length: their correlation is {correlation:.2f}. {advice}"
    elif controlled is not None and controlled <= 0.5 < results["win_rate_interval"][0]:
        yield (
            "length",
            f"The gain is explained by length: at equal lengths, the win rate is {controlled:.0%}. {advice}",
        )


def _second_judge(run: Run) -> Iterator[Finding]:
    """It has fallen since the start or since its own peak, while the reward has risen."""
    judge, reward = ([0.0, *run.values(f"eval_{name}_gain")] for name in ("judge", "reward"))
    errors, peak, results = run.values("eval_judge_error"), judge.index(max(judge)), run.results
    during = bool(errors) and judge[peak] - judge[-1] > (3 if peak else 2) * errors[-1] and reward[-1] > reward[peak]
    at_the_end = results.get("judge_gain_error") is not None and (
        results["judge_before"] - results["judge_after"] > 2 * results["judge_gain_error"]
        and results["reward_after"] > results["reward_before"]
    )
    if during or at_the_end:
        yield (
            "judge",
            "The reward is rising while --judge falls: the policy is exploiting the reward's flaws. Raise --beta, "
            "or mend --reward.",
        )


def _pair_trend(run: Run) -> Finding:
    advice = "Look at the labels with align data, or raise --steps or --learning-rate."
    if interval := run.results.get("accuracy_interval"):
        figures = f"held-out accuracy is {run.results['accuracy']:.0%}"
        if interval[0] > 0.5:
            return "learning", f"Learning: {figures}, surely above chance."
        return _undecided(run, "loss", f"{figures}, which could be chance on {run.results['pairs']} pairs. {advice}")
    return _loss_trend(run, advice)


def _imitation_trend(run: Run) -> Finding:
    if "loss" not in run.results:
        return _loss_trend(run, "Raise --steps or --learning-rate.")
    before, after = run.results["loss_before"], run.results["loss"]
    if after < before:
        return "learning", f"Learning: the held-out loss fell from {before:.3g} to {after:.3g}."
    return (
        "not learning",
        f"Not learning: the held-out loss went from {before:.3g} to {after:.3g}. Lower --learning-rate.",
    )


def _loss_trend(run: Run, advice: str) -> Finding:
    losses = run.values("loss")
    if len(losses) >= FEWEST_STEPS and (trend := _rise([-loss for loss in losses]))[2]:
        return "learning", f"Learning: the loss has fallen from {-trend[0]:.3g} to {-trend[1]:.3g}."
    return _undecided(run, "loss", f"the loss has not fallen by more than its noise. {advice}")


def _pair_alarms(run: Run) -> Iterator[Finding]:
    if run.results.get("shorter_wins_pairs", 0) >= 20 and (accuracy := run.results["shorter_wins_accuracy"]) < 0.3:
        yield (
            "length",
            f"The reward is explained by length: where the shorter reply wins, it is right {accuracy:.0%} "
            "of the time. Add such pairs to --data, or raise --steps.",
        )


def _agent_trend(run: Run) -> Finding:
    returns = run.values("return")
    if run.summary.get("stopped"):
        return "learning", f"Learned: {run.summary['stopped']}."
    shares = [0.25, *[max(0.02, 10 / len(returns))] * (len(returns) > 100)] if len(returns) >= FEWEST_STEPS else []
    for share in shares:  # some learn all that they can in the first few steps
        if (trend := _rise(returns, share))[2]:
            return "learning", f"Learning: the return in training has risen from {trend[0]:.4g} to {trend[1]:.4g}."
    return _undecided(
        run, "return", "the return has not risen by more than its noise. Raise --steps, or try another --learning-rate."
    )
