"""What every language-model trainer shares: the optimiser of the model that it is for, and the schedule."""

from collections.abc import Callable
from dataclasses import asdict
from datetime import date
from pathlib import Path
from typing import Any

from torch import Tensor

from align import algorithms, data, lm, rl
from align.data.prepare import length_limit
from align.options.training import Offline, Online
from align.records import Metrics
from align.stored.pretrained import Pretrained
from align.system.hardware import Hardware
from align.system.seeds import seeded_torch
from align.trainers.memory import Planner
from align.trainers.rates import RateRule

WARM_UP = 0.05  # of the steps


class Trainer:
    optimiser: lm.Optimiser
    renderer: data.Renderer
    hardware: Hardware  # the planner gives it, once the data has been read
    floor = float("-inf")
    rate_rule = RateRule(5e-5, size_exponent=1.0)
    examples = 0  # or pairs, if it trains on a fixed file

    def __init__(self, options: Offline | Online) -> None:
        if options.template_date is None:
            options = options.model_copy(update={"template_date": date.today().isoformat()})
        self.options = options
        self.pretrained = Pretrained.find(options.model, options.trust_remote_code)
        self.planner = Planner(options)
        self.planner.refuse_if_hopeless()
        self.skipped = data.SkippedRows(options.skip_bad_rows)
        self.done = 0

    @classmethod
    def roles(cls, options: Any) -> list[algorithms.Role]:
        """Return the roles that a run with these options loads."""
        return list(algorithms.find(options.command).roles)

    def set_steps(self, steps: int, fewest_between_evaluations: int) -> None:
        self.steps = steps
        self.schedule = rl.Schedule(steps, WARM_UP)
        self.eval_every = self.options.eval_every or max(steps // 10, fewest_between_evaluations)

    def load(self, loader: Callable[..., lm.Model]) -> lm.Model:
        """Load the model to train. Any new weights follow from the seed."""
        with seeded_torch(self.options.seed, self.hardware.device):
            return loader(self.pretrained, self.hardware, trainable=True, rank=self.options.lora_rank)

    def make_optimiser(self, model: lm.Model) -> lm.Optimiser:
        if model.trunk.hardware.gradient_checkpointing:
            model.trunk.recompute_activations()
        return lm.Optimiser(model, model.trunk.hardware.dtype, self.options.max_grad_norm)

    @property
    def peak_rate(self) -> float:
        parameters = self.optimiser.model.trunk.shape.weights
        default = self.rate_rule.rate(parameters, bool(self.options.lora_rank), self.examples)
        return self.options.learning_rate or default

    @property
    def rate(self) -> float:
        return self.peak_rate * self.schedule.share(self.done)

    @property
    def resolved(self) -> Metrics:
        """The values taken by the options whose defaults depend on the model, the data or the day."""
        new_tokens = getattr(self.options, "max_new_tokens", None)
        return {
            "learning_rate": self.peak_rate,
            "steps": self.schedule.steps,
            "eval_every": self.eval_every,
            "max_length": length_limit(self.options.max_length, self.renderer.context, new_tokens),
            "template_date": self.options.template_date,
        }

    def weights(self) -> dict[str, Tensor]:
        return self.optimiser.weights()

    def load_weights(self, weights: dict[str, Any]) -> None:
        self.optimiser.load_weights(weights)

    def exported_weights(self, folder: Path) -> dict[str, Tensor]:
        return lm.saved_weights(self.optimiser.model, folder)

    def state_dict(self) -> dict[str, Any]:
        return {"done": self.done, "schedule": asdict(self.schedule), "model": self.optimiser.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.done = state["done"]
        self.schedule = rl.Schedule(**state["schedule"]).extended(self.done, self.steps)
        self.optimiser.load_state_dict(state["model"])

    def export(self, folder: Path) -> None:
        pad_token_id = self.renderer.save(Path(folder))
        lm.save(self.optimiser, Path(folder), pad_token_id, self.renderer.stop_ids)
