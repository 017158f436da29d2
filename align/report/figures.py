"""A run's held-out figures in words, for the terminal and the page alike."""

from align.records import Metrics
from align.report.numbers import both, number

Figure = tuple[str, str, str]  # its name, its value and a note


def figures(results: Metrics) -> list[Figure]:
    if "return" in results:
        note = f"mean of {results['episodes']} episodes, spread {number(results['return_spread'])}"
        return [("return", number(results["return"], digits=4), note)]
    found = []
    if results.get("accuracy") is not None:
        found += _reward_model(results)
    if "loss_before" in results:
        note = f"nats a token, on {results['examples']:,} held-out examples"
        found.append(("loss", _change(results["loss_before"], results["loss"]), note))
    if "kl" in results:
        found += _judged(results) + _replies(results) + _drift(results)
    return found


def _change(before: float, after: float) -> str:
    return " → ".join(both(before, after))


def _change_of(results: Metrics, name: str, form: str | None = None) -> str:
    before, after = results[f"{name}_before"], results[f"{name}_after"]
    return f"{before:{form}} → {after:{form}}" if form else _change(before, after)


def _interval(bounds: list[float]) -> str:
    return f"95% interval {bounds[0]:.0%} to {bounds[1]:.0%}"


def _reward_model(results: Metrics) -> list[Figure]:
    shorter = results["shorter_wins_accuracy"]
    return [
        (
            "accuracy",
            f"{results['accuracy']:.1%}",
            f"{results['pairs']:,} held-out pairs, {_interval(results['accuracy_interval'])}",
        ),
        ("longer reply", f"{results['longer_reply_accuracy']:.1%}", "the accuracy of always picking it"),
        (
            "shorter wins",
            "none" if shorter is None else f"{shorter:.1%}",
            f"accuracy on those {results['shorter_wins_pairs']:,} pairs",
        ),
        ("calibration", f"{results['calibration_error']:.1%}", "mean gap between confidence and accuracy"),
    ]


def _judged(results: Metrics) -> list[Figure]:
    """Return what the reward and the judge, if there are any, made of a policy's replies."""
    found = []
    if "favourable_after" in results:
        found.append(("favourable", _change_of(results, "favourable", ".0%"), "of replies, as the classifier judges"))
    for name, prefix in [("reward", ""), ("judge", "judge_")]:
        if f"{name}_after" in results:  # a judge of pairs gives no scores
            gain = results[f"{name}_after"] - results[f"{name}_before"]
            note = f"{results['replies']:,} held-out replies, gain {number(gain)}"
            if error := results[prefix + "gain_error"]:
                note += f" ± {number(error, digits=2)} (standard error)"
            found.append((name, _change_of(results, name), note))
        parts = [key.removesuffix("_after") for key in results if key.startswith(f"{name}/") and key.endswith("_after")]
        parts = [part for part in parts if f"{part}_before" in results]  # it may have applied to no reply then
        for part in parts:
            found.append((part.partition("/")[2], _change_of(results, part), "one part of it, before its weight"))
        if f"{prefix}win_rate" not in results:
            continue
        controlled = results[prefix + "length_controlled_win_rate"]
        found += [
            (
                f"{prefix}win rate".replace("_", "'s "),
                f"{results[prefix + 'win_rate']:.0%}",
                _interval(results[prefix + "win_rate_interval"]),
            ),
            (
                f"{prefix}at same length".replace("_", " "),
                "cannot tell" if controlled is None else f"{controlled:.0%}",
                "that win rate, with length taken out",
            ),
        ]
    return found


def _replies(results: Metrics) -> list[Figure]:
    found = [
        ("KL", f"{results['kl']:z.2f}", f"nats a reply, on {results['replies']:,} held-out replies"),
        ("length", _change_of(results, "length", ".0f"), "tokens"),
        ("repetition", _change_of(results, "repetition", ".0%"), "of three-word runs in a reply"),
    ]
    if "repeats_after" in results:  # 0.1.0 did not count them
        found.append(("repeats", _change_of(results, "repeats", ".0%"), "of replies say something twice"))
    return [*found, ("diversity", _change_of(results, "diversity", ".0%"), "of word pairs are distinct")]


def _drift(results: Metrics) -> list[Figure]:
    found = []
    if results.get("drift") is not None:
        note = f"nats a token on general conversations, where the loss went {_change_of(results, 'general_loss')}"
        found.append(("drift", f"{results['drift']:.2f}", note))
    if results.get("forgetting") is not None:
        note = "nats a token by which its former general answers are less likely"
        found.append(("forgetting", f"{results['forgetting']:z.2f}", note))
    if results.get("general_questions"):
        right = f"{results['general_right_before']} → {results['general_right_after']}"
        found.append(("general answers", right, f"are right, of {results['general_questions']}"))
    return found
