"""What any policy's held-out replies show, and its answers to general questions.

The thresholds come from runs of SmolLM2 whose replies were read. docs/runs.md has their figures.
"""

import math
from collections.abc import Iterator

from align.records import Metrics
from align.report.numbers import from_to
from align.report.run import Run
from align.report.verdict.findings import Finding, worse
from align.report.verdict.trends import SURE, z_score

UNCHANGED_KL = 2.0  # nats a reply
UNCHANGED_TOKEN_KL = 0.025  # nats a token. A reply of a few tokens can become another for much less than 2 nats
LEAST_GAIN = 0.1  # of the reward's standard deviation at the start
MORE_REPEATS = 0.2  # of the replies
SOME_FORGETTING = 0.15  # nats a token
MUCH_FORGETTING = 0.5
MUCH_HIGHER_LOSS = 1.5  # times the starting model's, on the general conversations
FEWEST_KNOWN = 8  # general questions that the starting model must get right, for their count to say anything


def unchanged(run: Run, advice: str, despite: str = "") -> Finding | None:
    """Return the finding that the replies are nearly the starting model's, if they are."""
    kl = run.results.get("kl")
    if kl is None or kl >= min(UNCHANGED_KL, UNCHANGED_TOKEN_KL * run.results["length_after"]):
        return None
    evidence = f"they are {max(kl, 0.0):.2f} nats a reply from the starting model's"
    if despite:
        evidence += f", although {despite}"
    return Finding("unchanged", f"Replies hardly changed: {evidence}. {advice}")


def reward_gain(run: Run) -> tuple[float, bool]:
    """Return the z-score of the held-out reward's change, and whether that change is large enough to matter."""
    results = run.results
    gain = results["reward_after"] - results["reward_before"]
    spread = results.get("reward_spread_before", next(iter(run.values("reward_spread")), 0.0))  # 0.1.0 had no figure
    return z_score(gain, results["gain_error"], results["prompts"]), abs(gain) >= LEAST_GAIN * spread


def reward_fell(run: Run) -> Finding | None:
    """Return the finding that held-out reward has surely fallen, if it has. In a chain, any policy may have one."""
    if run.results.get("gain_error") is None:
        return None
    z, matters = reward_gain(run)
    if z >= -SURE or not matters:
        return None
    change = from_to(run.results["reward_before"], run.results["reward_after"])
    return worse(f"held-out reward fell {change}. Lower --learning-rate, and read the replies.")


def faults(run: Run) -> Iterator[Finding]:
    results = run.results
    if finding := reward_fell(run):
        yield finding
    if "repeats_after" in results and _repeats_more(results):
        shares = (
            f"{results['repeats_after']:.0%} of its replies say something twice, from {results['repeats_before']:.0%}"
        )
        yield Finding("repeats", f"The model repeats itself: {shares}. {_hold_back(run)}")
    if results.get("drift") is not None and (evidence := _general_losses(results)):
        yield Finding("drifted", f"The model has drifted far: {evidence}. {_hold_back(run)}")


def remarks(run: Run) -> Iterator[Finding]:
    results = run.results
    forgetting = results.get("forgetting") or 0.0
    if forgetting <= SOME_FORGETTING:
        return
    evidence = f"its former answers to general questions are {forgetting:.2f} nats a token less likely"
    if _knew_enough(results):
        evidence += f", and {_right_answers(results)}"
    advice = f"Read the ones that moved most. If they got worse, {_hold_back(run).lower()}"
    yield Finding("drifted", f"The model has drifted: {evidence}. {advice}", "warning")


def _repeats_more(results: Metrics) -> bool:
    """Return whether more replies repeat themselves than the starting model or the data explain."""
    usual = max(results["repeats_before"], results.get("repeats_in_data", 0.0))
    now = results["repeats_after"]
    pooled = (usual + now) / 2
    error = math.sqrt(2 * pooled * (1 - pooled) / results["replies"])
    return now - usual > max(MORE_REPEATS, 2 * error)


def _knew_enough(results: Metrics) -> bool:
    return bool(results.get("general_right_before", 0) >= FEWEST_KNOWN)


def _right_answers(results: Metrics) -> str:
    after, before = results["general_right_after"], results["general_right_before"]
    return f"it gets {after} of {results['general_questions']} general questions right, where it got {before}"


def _general_losses(results: Metrics) -> str | None:
    """Return the evidence that the model has lost much of what it could do, if there is any.

    A chat model that has only grown wordier may reach no answer in the tokens that it is given, and finds our short
    ones less likely. But it does not find its own former answers less likely.
    """
    forgetting = results.get("forgetting", math.inf)
    if _knew_enough(results):
        net_loss = results["general_right_before"] - results["general_right_after"]
        changed = 2 * results["general_lost"] - net_loss
        is_sure = net_loss > 2 * math.sqrt(changed)  # McNemar's test
        return _right_answers(results) if is_sure and forgetting > SOME_FORGETTING else None
    before, after = results["general_loss_before"], results["general_loss_after"]
    has_lost_much = after > MUCH_HIGHER_LOSS * before and forgetting > MUCH_FORGETTING
    return f"its loss on general conversations rose {from_to(before, after)}" if has_lost_much else None


def _hold_back(run: Run) -> str:
    remedy = "raise --beta" if "beta" in run.options else "add general examples to --data"
    return f"Lower --learning-rate or --steps, or {remedy}."
