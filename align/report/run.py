"""A run's summary and curves, read from its folder."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from align.errors import UserError
from align.records import Metrics
from align.stored.runs import read_log, read_summary


@dataclass(frozen=True)
class Run:
    folder: Path
    summary: Metrics
    curves: dict[str, tuple[list[int], list[float]]]  # by metric, its steps and its values

    @classmethod
    def read(cls, folder: Path, summary: Metrics | None = None) -> "Run":
        summary = summary or read_summary(folder)
        if summary["options"]["command"] == "run":  # the last stage to train is the run to show
            begun = [name for name in summary["stages"] if (folder / name / "summary.json").is_file()]
            if not begun:
                raise UserError(f"{folder} has no stage that has begun to train.")
            stage = cls.read(folder / begun[-1])
            if "kl" in summary["eval"] and "kl" in stage.results:  # a later stage has evaluated this policy anew
                return cls(stage.folder, stage.summary | {"eval": summary["eval"]}, stage.curves)
            return stage
        curves: dict[str, tuple[list[int], list[float]]] = defaultdict(lambda: ([], []))
        for line in read_log(folder / "metrics.jsonl"):
            for name, value in line.items():
                if isinstance(value, int | float):
                    steps, values = curves[name]
                    steps.append(line["step"])
                    values.append(value)
        return cls(folder, summary, dict(curves))

    @property
    def options(self) -> Metrics:
        return self.summary["options"]

    @property
    def results(self) -> Metrics:
        return self.summary["eval"]

    @property
    def finished(self) -> bool:
        return self.summary["status"] == "finished"

    def values(self, name: str) -> list[float]:
        return self.curves.get(name, ([], []))[1]
