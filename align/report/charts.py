"""What the page's charts show, as plain data for its script."""

import math
from collections.abc import Sequence
from statistics import fmean

from align.records import Metrics
from align.report.run import Run

POINTS = 400  # a longer curve is averaged down to this many

TITLES = {
    "return": "Return",
    "reward": "Reward",
    "kl": "KL, nats a reply",
    "accuracy": "Accuracy",
    "eval_judge": "Second judge, held out",
    "loss": "Loss",
    "entropy": "Entropy, nats a token",
    "length": "Length",
    "cut_off": "Share of replies cut off",
    "explained_variance": "Variance that the critic explains",
}


def charts(runs: Sequence[Run], names: Sequence[str]) -> list[Metrics]:
    """Return the charts, each with a title, an x axis label and series. A held-out series is drawn as points."""

    def series(index: int, label: str, x: Sequence[float], y: Sequence[float], style: str = "line") -> Metrics:
        if len(runs) == 1:
            name = label
        elif style == "line":
            name = names[index]
        else:
            name = f"{names[index]} {label}"
        return {"run": index, "name": name, "x": _downsampled(x), "y": _downsampled(y), "style": style}

    found: list[Metrics] = []
    parts = {
        name: f"Reward: {name.partition('/')[2]}" for run in runs for name in run.curves if name.startswith("reward/")
    }
    for metric, title in (TITLES | parts).items():
        lines = [
            series(index, label, *run.curves[name], style)
            for index, run in enumerate(runs)
            for name, label, style in ((metric, "training", "line"), (f"eval_{metric}", "held out", "points"))
            if name in run.curves
        ]
        found.append({"title": title, "x": "step", "series": lines})
    policies = [(index, run) for index, run in enumerate(runs) if run.values("kl")]
    reward_by_kl = [series(index, "steps", run.values("kl"), run.values("reward"), "cloud") for index, run in policies]
    found.insert(3, {"title": "Reward against KL", "x": "KL, nats a reply", "series": reward_by_kl})
    calibrated = [
        series(index, "held out", [row["confidence"] for row in table], [row["accuracy"] for row in table], "points")
        for index, run in enumerate(runs)
        if (table := run.results.get("calibration"))
    ]
    found.append({"title": "Accuracy against confidence", "x": "confidence", "series": calibrated, "diagonal": True})
    return [chart for chart in found if chart["series"]]


def _downsampled(values: Sequence[float]) -> list[float]:
    size = math.ceil(len(values) / POINTS)
    return [round(fmean(values[start : start + size]), 6) for start in range(0, len(values), size)]
