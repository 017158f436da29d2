"""What a loss on pairs may ask for, against stock Transformers, and what is loaded for it."""

import math

import pytest
import torch
import torch.nn.functional as F

import align
from align import UserError, lm
from align.objectives.preference import ScoredReplies, winner_nll
from align.options import DPOOptions
from align.trainers import memory
from tests import tiny

STOP = 1
ROWS = [{"prompt": f"film {n} is", "chosen": "a good story" + " is" * n, "rejected": "bad"} for n in range(4)]


def simpo(chosen_logp, rejected_logp, chosen_length, rejected_length, beta):
    return -F.logsigmoid(beta * (chosen_logp / chosen_length - rejected_logp / rejected_length) - 0.5)


def directly(model, comparisons):
    """Each pair's summed log-probabilities and lengths."""
    found = {"chosen_logp": [], "rejected_logp": [], "chosen_length": [], "rejected_length": []}
    for comparison in comparisons:
        (preference,) = comparison.preferences
        for side in ("chosen", "rejected"):
            ids = comparison.group.replies[getattr(preference, side)].ids
            if STOP in ids:  # the line end that a chat template puts after it does not count
                ids = ids[: ids.index(STOP) + 1]
            found[f"{side}_logp"].append(tiny.stock_logp(model, comparison.group.prompt, ids).sum().item())
            found[f"{side}_length"].append(float(len(ids)))
    return {name: torch.tensor(values) for name, values in found.items()}


def on_rows(command, model, loss, **changes):
    return tiny.trainer(command, model, data=ROWS, eval_data="none", batch_size=4, loss=loss, **changes)


@pytest.mark.parametrize("micro_tokens", [16, 1024])
def test_every_input_of_a_loss_equals_a_direct_calculation(chat_model, micro_tokens):
    calls = []

    def recording(**inputs):
        calls.append(inputs)
        return -F.logsigmoid(inputs["chosen"] - inputs["rejected"])

    trainer = on_rows("dpo", chat_model, recording, beta=0.3, micro_tokens=micro_tokens)
    trainer.step()
    trainer.export("moved")
    calls.clear()
    trainer.step()

    now, start = (directly(tiny.stock(folder), trainer.training) for folder in ("moved", chat_model))
    expected = dict(now)
    for side in ("chosen", "rejected"):
        expected[f"{side}_ref_logp"] = start[f"{side}_logp"]
        expected[side] = 0.3 * (now[f"{side}_logp"] - start[f"{side}_logp"])
    assert expected["chosen"].abs().min() > 0.01
    seen = {name: torch.cat([call[name].detach().cpu() for call in calls]) for name in expected}
    for name in expected:  # the pairs come in any order, and no two have the same length
        found = seen[name][seen["chosen_length"].argsort()]
        torch.testing.assert_close(found, expected[name][expected["chosen_length"].argsort()], atol=1e-4, rtol=0)


def test_a_reference_free_loss_loads_no_reference(chat_model, monkeypatch):
    monkeypatch.setattr(lm, "reference_for", lambda _: pytest.fail("A reference was loaded."))
    trainer = on_rows("dpo", chat_model, simpo, beta=2.0)
    expected = simpo(**directly(tiny.stock(chat_model), trainer.training), beta=2.0).mean().item()
    assert trainer.step()["loss"] == pytest.approx(expected, abs=1e-4)
    assert trainer.step()["loss"] < expected


@pytest.mark.parametrize(
    ("loss", "is_counted"),
    [
        (None, True),
        ("ipo", True),
        (simpo, False),
        (lambda chosen, rejected_logp: rejected_logp - chosen, True),
        (lambda chosen_logp, chosen_ref_logp=0: chosen_ref_logp - chosen_logp, True),
        (lambda **inputs: -inputs["chosen_logp"], True),
    ],
)
def test_the_estimate_counts_a_reference_only_if_the_loss_asks_for_it(base_model, loss, is_counted):
    frozen = memory.Planner(DPOOptions(model=base_model, data=ROWS, loss=loss)).best_fit().parts["frozen weights"]
    assert (frozen > 0) == is_counted


def test_a_reward_models_loss_has_lengths_and_no_log_probabilities(base_model):
    trainer = on_rows("reward", base_model, lambda chosen, chosen_length: 0 * chosen + chosen_length)
    lengths = directly(tiny.stock(base_model), trainer.training)["chosen_length"]
    assert trainer.step()["loss"] == pytest.approx(lengths.mean().item())
    with pytest.raises(UserError, match="asks for chosen_logp, but can have only chosen, chosen_length"):
        on_rows("reward", base_model, simpo)


def test_without_a_reference_a_model_that_was_right_all_along_is_not_said_to_learn(chat_model):
    given = {"data": tiny.pairs(200), "loss": simpo, "beta": 2.0, "steps": 12, "precision": "fp32"}
    taught = align.train_dpo(model=chat_model, learning_rate=3e-3, out="taught", **given)
    assert taught["eval"]["accuracy_before"] < taught["eval"]["accuracy"]
    assert [finding["code"] for finding in taught["verdict"]] == ["learning", "drifted"]

    idle = align.train_dpo(model="taught", learning_rate=1e-30, out="idle", **given)
    assert idle["eval"]["accuracy_interval"][0] > 0.5
    assert idle["eval"]["accuracy_before"] == idle["eval"]["accuracy"] == taught["eval"]["accuracy"]
    assert [finding["code"] for finding in idle["verdict"]] == ["fitted"]


@pytest.mark.parametrize("micro_tokens", [16, 1024])
def test_dpos_default_loss_adds_the_winners_likelihood(chat_model, micro_tokens):
    trainer = on_rows("dpo", chat_model, None, micro_tokens=micro_tokens)
    direct = directly(tiny.stock(chat_model), trainer.training)
    nll = -(direct["chosen_logp"] / direct["chosen_length"]).mean().item()
    assert trainer.step()["loss"] == pytest.approx(math.log(2) + 0.2 * nll, abs=1e-4)


def test_the_likelihood_term_follows_the_label_and_survives_an_empty_reply():
    chosen = ScoredReplies(torch.zeros(4), torch.tensor([2.0, 2.0, 2.0, 0.0]), torch.tensor([-2.0, -2.0, -2.0, 0.0]))
    rejected = ScoredReplies(torch.zeros(4), torch.full((4,), 4.0), torch.full((4,), -12.0))
    assert winner_nll(chosen, rejected, torch.tensor([1.0, 0.0, 0.75, 1.0])).tolist() == [1.0, 3.0, 1.5, 0.0]


def test_the_likelihood_term_raises_a_winner_that_dpo_alone_leaves_behind(chat_model):
    def winners_logp(**given):
        trainer = on_rows("dpo", chat_model, None, steps=20, learning_rate=1e-2, beta=2.0, **given)
        while trainer.done < trainer.steps:
            trainer.step()
        return lm.infer(trainer.policy, [each.group for each in trainer.training], "logp").logp.sum(1)[::2].mean()

    assert winners_logp() > winners_logp(nll_coef=0) + 5


def test_another_loss_gets_the_likelihood_term_only_when_asked():
    given = {"model": "m", "data": "d"}
    assert DPOOptions(**given, loss="ipo").nll_coef == DPOOptions(**given, loss=simpo).nll_coef == 0
    assert DPOOptions.for_command("simpo")(**given).nll_coef == 0
    assert DPOOptions(**given, loss="ipo", nll_coef=1).nll_coef == 1
