"""A run's held-out figures in words, for the terminal and the page alike."""

from align.records import Metrics

Figure = tuple[str, str, str]  # its name, its value and a note


def figures(results: Metrics) -> list[Figure]:
    if "return" in results:
        note = f"mean of {results['episodes']} episodes, spread {results['return_spread']:.3g}"
        return [("return", f"{results['return']:.4g}", note)]
    if results.get("accuracy") is not None:
        return _reward_model(results)
    if "loss_before" in results:
        note = f"nats a token, on {results['examples']:,} held-out examples"
        return [("loss", f"{results['loss_before']:.3f} → {results['loss']:.3f}", note)]
    return _policy(results) if "kl" in results else []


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


def _policy(results: Metrics) -> list[Figure]:
    def change(name: str, form: str) -> str:
        return f"{results[name + '_before']:{form}} → {results[name + '_after']:{form}}"

    found = []
    if "favourable_after" in results:
        found.append(("favourable", change("favourable", ".0%"), "of replies, as the classifier judges"))
    for name, prefix in [("reward", ""), ("judge", "judge_")]:
        if f"{name}_after" in results:  # a judge of pairs gives no scores
            error = results[prefix + "gain_error"]
            note = f"{results['replies']:,} held-out replies" + (f", gain ± {error:.2g}" if error else "")
            found.append((name, change(name, ".3g"), note))
        parts = [key.removesuffix("_after") for key in results if key.startswith(f"{name}/") and key.endswith("_after")]
        parts = [part for part in parts if f"{part}_before" in results]  # it may have applied to no reply then
        found += [(part.partition("/")[2], change(part, ".3g"), "one part of it, before its weight") for part in parts]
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
    return [
        *found,
        ("KL", f"{results['kl']:.2f}", "nats a reply"),
        ("length", change("length", ".0f"), "tokens"),
        ("repetition", change("repetition", ".0%"), "of three-word runs in a reply"),
        ("diversity", change("diversity", ".0%"), "of word pairs are distinct"),
    ]
