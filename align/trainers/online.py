"""What a trainer that learns from its own replies needs: prompts, policy, reference, rewards and held-out judging."""

import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from align import data, lm, rl
from align.evaluation import Contest
from align.evaluation.policies import Judged
from align.functions import AskingFunction, refuse_unused
from align.hardware import Hardware
from align.options import PPOOptions
from align.pretrained import Pretrained
from align.records import Metrics
from align.rewards import load_reward
from align.trainers.rollouts import Collector, Rollout
from align.trainers.trainer import Trainer


class OnlineTrainer(Trainer):
    def __init__(self, options: PPOOptions, functions: Sequence[AskingFunction]) -> None:
        super().__init__(options, options.steps, 10)
        self.options, self.hardware = options, Hardware.of(options)
        pretrained = Pretrained.find(options.model, options.trust_remote_code)
        self.renderer, ledger = data.Renderer(pretrained, options), data.Ledger(options.skip_bad_rows)
        training, held_out = (
            data.prompts(data.distinct(examples, ledger), self.renderer, options, ledger, data.LONGEST_PROMPT)
            for examples in data.split(options, "prompts", ledger)
        )
        data.require(training, options.data, ledger)
        self.picking, self.held_out = data.divide(held_out)

        self.reward = load_reward(options)
        self.judges = {"reward": self.reward} | (
            {"judge": load_reward(options, options.judge)} if options.judge else {}
        )
        refuse_unused(options.settings, [*functions, *(f for judge in self.judges.values() for f in judge.functions)])
        for judge in self.judges.values():
            judge.check(prompt.example for prompt in training + held_out)

        self.policy = lm.load_policy(pretrained, self.hardware, trainable=True)
        self.policy.temperature = options.temperature
        self.reference = self.policy.frozen_copy(self.hardware.dtype)
        self.optimiser = lm.Optimiser(self.policy, self.hardware.dtype, options.max_grad_norm)
        self.collector = Collector(self.policy, self.reference, self.renderer, self.reward, training, options)
        self.calibration = self.collector.calibrate()
        if self.picking:  # a whole standard deviation down, so that noise in judging cannot throw a run away
            self.floor = statistics.fmean(self.calibration[1]) - 1
        self.kl = rl.KLCoefficient(options.beta, options.kl_target)
        self._start: Judged | None = None  # the starting model on the prompts that pick the best step

        chat = any(self.renderer.template.is_chat(prompt.example) for prompt in training)
        self.facts: Metrics = {"prompts": len(training), "chat": chat, "left_out": ledger.counts()}
        self.inputs = {
            f"--{name} on the hub": part.revision for name, part in {"model": pretrained, **self.judges}.items()
        }
        self.inputs["the data as tokens"] = data.checksum(prompt.ids for prompt in training)

    def close_step(self, rollout: Rollout, kl: Tensor, advantages: Tensor) -> Metrics:
        """Count the step, adapt β and hold the run to its KL budget. Returns the rollout's metrics."""
        metrics = rollout.metrics(kl, advantages) | {"beta": self.kl.beta, "learning_rate": self.rate}
        self.kl.observe(metrics["kl"])
        self.done += 1
        if (budget := self.options.kl_budget) is not None and metrics["kl"] > budget:
            self.steps, metrics["stopped"] = self.done, f"the KL passed --kl-budget {budget:g}"
        return metrics

    def _contest(self, prompts: Sequence[data.Prompt], size: int, purpose: str) -> Contest:
        key = self.options.seed, purpose, 0
        return Contest(self.reference, self.renderer, self.judges, prompts, size, self.options.max_new_tokens, key)

    def validate(self) -> Metrics:
        """The score is what training maximises, at the starting β, so that steps under other βs compare."""
        if not self.picking:
            return {}
        contest = self._contest(self.picking, math.ceil(self.options.eval_size / 2), "selection")
        now = contest.play(self.policy)
        kl = contest.kl(self.policy, now.replies)
        net = (
            statistics.fmean(self.collector.scores(now.replies, now.scores["reward"].tolist())) - self.options.beta * kl
        )
        metrics: Metrics = {"score": net, "net_reward": net, "kl": kl} | {
            name: float(s.mean()) for name, s in now.scores.items()
        }
        if "judge" in self.judges:
            self._start = self._start or contest.play(self.reference)
            for name, scores in now.scores.items():
                gains = scores - self._start.scores[name]
                metrics |= {
                    f"{name}_gain": float(gains.mean()),
                    f"{name}_error": rl.standard_error(gains, contest.clusters),
                }
        return metrics

    def evaluate(self) -> Metrics:
        if not self.held_out:
            return {}
        return self._contest(self.held_out, self.options.eval_size, "evaluation").compare(self.policy)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "beta": self.kl.beta,
            "calibration": (self.collector.centre, self.collector.scale),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.kl.beta, (self.collector.centre, self.collector.scale) = state["beta"], state["calibration"]

    def export(self, folder: Path) -> None:
        self.renderer.save(folder)
        lm.save(self.optimiser, folder)
