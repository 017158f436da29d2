"""What the trainers that learn from a fixed file share: its examples, and the order in which they come."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from align import algorithms, data, lm
from align.options.training import Offline
from align.records import Example, Metrics
from align.system import processes
from align.system.terminal import say
from align.trainers.base import Trainer
from align.trainers.evidence import ReplyEvidence


class OfflineTrainer(Trainer, ABC):
    reference: lm.Model | None = None  # the starting model, if training needs it
    evidence: ReplyEvidence | None = None  # for a policy, if anything is held out

    def read_data(self, options: Offline, tokenise: Callable[[Sequence[Example]], list[data.Comparison]]) -> None:
        """Read the training, validation and held-out examples, and plan the steps over them."""
        content = algorithms.find(options.command).data
        training, held_out = data.read_splits(options, content, self.skipped)
        self.training = tokenise(training)
        validation, test = data.split_held_out(tokenise(held_out))
        data.require_rows(self.training, options.data, self.skipped)
        self.validation = validation[: math.ceil(options.eval_size / 4)]
        self.held_out = test[: options.eval_size]
        every = (*self.training, *self.validation, *self.held_out)
        self.hardware = self.planner.plan(longest=max(each.group.length for each in every))

        sizes = [len(each.preferences) or 1 for each in self.training]
        self.stream = data.BatchSampler(sizes, options.batch_size, options.seed, options.shuffle)
        self.examples = self.stream.parts
        self.set_steps(options.planned_steps(self.examples), fewest_between_evaluations=50)

        groups = (each.group for each in self.training)
        ids = (ids for group in groups for ids in (group.prompt, *(reply.ids for reply in group.replies)))
        self.inputs = {"--model on the hub": self.pretrained.revision, "the data as tokens": data.checksum(ids)}
        unit = "pairs" if content == "preferences" else "examples"
        self.facts: Metrics = {unit: self.stream.parts, "left_out": self.skipped.counts()}
        if self.held_out and algorithms.find(options.command).trains_policy:
            self.evidence = ReplyEvidence(self.pretrained, options, self.renderer, self.validation, self.held_out)
            if "reference" not in self.roles(options):
                _ = self.pretrained.identity  # noted now, to tell at the end whether its folder has changed

    def finish_step(self, update: lm.Update) -> Metrics:
        """Count the step as done, and return its metrics."""
        metrics = {
            "loss": update.loss,
            "grad_norm": update.grad_norm,
            "learning_rate": self.rate,
            "rejected": int(update.outcome != "applied"),
        }
        self.done += 1
        return metrics

    @abstractmethod
    def validate(self) -> Metrics: ...

    @abstractmethod
    def evaluate(self) -> Metrics: ...

    def validate_start(self) -> Metrics:
        return self.validate() if self.done == 0 else {}

    def preview(self) -> list[Metrics]:
        return self.evidence.preview(self.optimiser.model) if self.evidence else []

    def conclude(self) -> Metrics:
        """Add a policy's replies and drift to `evaluate`. The optimiser goes, to make room for the starting model."""
        results = self.evaluate()
        if self.evidence is None:
            return results
        policy = self.optimiser.model
        del self.optimiser
        reference = self.reference or self._starting_model(policy)
        if reference is None:
            return results
        replies = self.evidence.compare(policy, reference)
        return results | replies | {"samples": [*results.get("samples", ()), *replies.get("samples", ())]}

    def _starting_model(self, policy: lm.Model) -> lm.Model | None:
        if policy.adapter is not None:
            return lm.reference_for(policy)  # the same trunk, without the adapter
        if any(processes.gather(self.pretrained.has_changed())):
            say(f"{self.pretrained.name} has changed during the run, so there are no replies from before to compare.")
            return None
        reference = lm.reference_for(policy)
        lm.place([reference])
        return reference
