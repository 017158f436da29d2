"""A training step runs each model over no more replies than it must."""

from collections import Counter

import pytest

from align import lm
from tests import tiny

REPLIES = 16  # in a rollout
MEASURED = 16  # for update_kl, which needs 64 tokens, and so takes all of these short replies


@pytest.mark.parametrize(
    ("command", "changes", "policy", "critic"),
    [
        ("ppo", {"precision": "fp32", "minibatches": 1}, 0, 0),
        ("ppo", {"precision": "fp32", "minibatches": 2, "epochs": 2}, 0, REPLIES // 2),
        ("ppo", {"precision": "bf16", "minibatches": 2}, REPLIES, REPLIES // 2),
        ("grpo", {"precision": "fp32", "minibatches": 2}, 0, 0),
        ("grpo", {"precision": "bf16", "minibatches": 1}, 0, 0),
        ("grpo", {"precision": "bf16", "minibatches": 2, "epochs": 2}, REPLIES // 2, 0),
        ("rloo", {"precision": "fp32", "minibatches": 1}, 0, 0),
        ("rloo", {"precision": "bf16", "minibatches": 1}, REPLIES, 0),
    ],
)
def test_old_log_probabilities_and_values_reuse_other_passes(base_model, monkeypatch, command, changes, policy, critic):
    """`policy` and `critic` are the replies that each is run on only to find its old outputs."""
    trainer = tiny.trainer(command, base_model, max_new_tokens=3, learning_rate=1e-5, **changes)
    roles = {getattr(trainer, role, None): role for role in ("policy", "reference", "critic")}
    seen, infer, update = Counter(), lm.infer, lm.update

    def counted_infer(model, groups, *arguments, **keywords):
        seen["infer", roles[model]] += sum(len(group.replies) for group in groups)
        return infer(model, groups, *arguments, **keywords)

    def counted_update(optimiser, groups, *arguments, **keywords):
        seen["update", roles[optimiser.model]] += sum(len(group.replies) for group in groups)
        return update(optimiser, groups, *arguments, **keywords)

    monkeypatch.setattr(lm, "infer", counted_infer)
    monkeypatch.setattr(lm, "update", counted_update)
    trainer.step()
    trained = REPLIES * trainer.options.epochs
    assert seen == Counter(
        {
            ("infer", "reference"): REPLIES,
            ("infer", "policy"): policy + MEASURED,
            ("infer", "critic"): critic,
            ("update", "policy"): trained,
            ("update", "critic"): trained if command == "ppo" else 0,
        }
    )
