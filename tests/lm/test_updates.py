import pytest
import torch

from align import UserError, lm
from align.lm.backends import Backend
from align.lm.budgets import micro_batches
from align.lm.layouts.packed import Packed
from align.records import Group, Reply
from tests import tiny

GROUPS = [Group([5, 6, 7 + n], tuple(Reply([20 + n] * (1 + (n + r) % 7)) for r in range(1 + n % 3))) for n in range(8)]


def optimiser(folder, dtype=torch.float32, rate=1e-2, norm=1e9, **settings):
    made = lm.Optimiser(tiny.policy(folder, trainable=True, **settings), dtype, norm)
    made.set_rate(rate)
    return made


def likelihood(outputs, rows):
    return -outputs.logp


@pytest.mark.parametrize("budget", [1, 20, 4096])
def test_the_gradient_is_that_of_the_mean_over_tokens_for_any_micro_batch(base_model, budget):
    made, stock = optimiser(base_model, micro_tokens=budget), tiny.stock(base_model)
    update = lm.update(made, GROUPS, "logp", likelihood)
    loss = -torch.cat([tiny.stock_logp(stock, g.prompt, r.ids) for g in GROUPS for r in g.replies]).mean()
    loss.backward()
    assert update.loss == pytest.approx(loss.item(), abs=1e-5)
    expected = torch.cat([weight.grad.flatten() for weight in stock.parameters()])
    torch.testing.assert_close(tiny.moments(made) / 0.1, expected, atol=1e-5, rtol=1e-4)


def test_untrained_tokens_neither_count_nor_train(base_model):
    whole, cut = optimiser(base_model), optimiser(base_model)
    lm.update(whole, [Group([5], (Reply([6, 7, 8], trained=[0, 1, 0]),))], "logp", likelihood)
    lm.update(cut, [Group([5, 6], (Reply([7]),))], "logp", likelihood)
    torch.testing.assert_close(tiny.moments(whole), tiny.moments(cut))


def test_gradients_are_clipped(base_model):
    made = optimiser(base_model, norm=0.01)
    assert lm.update(made, GROUPS, "logp", likelihood).grad_norm > 1
    assert float(tiny.moments(made).norm()) == pytest.approx(0.001, rel=1e-3)


def test_micro_batches_keep_to_the_budget_and_never_split_a_comparison(base_model):
    model = tiny.policy(base_model, micro_tokens=12)
    for batch, _ in micro_batches(model, GROUPS):
        assert Packed(batch, model.windows, model.backend, model.device, with_last_tokens=True).ids.numel() <= 12
    assert [group for batch, _ in micro_batches(model, GROUPS, whole_groups=True) for group in batch] == GROUPS


def test_shared_tokens_are_laid_out_once():
    groups = [Group([1, 2, 3], (Reply([4, 5]), Reply([6]))), Group([1, 2, 7], (Reply([8, 9]),))]
    layout = Packed(groups, (None,), Backend(tiny.hardware()), torch.device("cpu"), with_last_tokens=True)
    assert layout.ids.tolist() == [[1, 2, 3, 4, 5, 6, 7, 8, 9]]


def test_tiny_updates_survive_bf16_and_reach_the_saved_model(base_model, tmp_path):
    made, start = optimiser(base_model, torch.bfloat16, rate=1e-6, micro_tokens=20), tiny.stock(base_model)
    for _ in range(3):
        lm.update(made, GROUPS, "logp", likelihood)
    assert made.model.backbone.dtype == torch.bfloat16
    lm.save(made, tmp_path)
    saved = tiny.stock(tmp_path)
    moved = (saved.transformer.ln_f.weight - start.transformer.ln_f.weight).abs()  # these weights are 1
    assert saved.dtype == torch.float32
    assert 1e-6 < moved.median() < 4e-6


def test_a_step_that_is_not_finite_never_reaches_the_weights(base_model):
    made = optimiser(base_model)
    before = {name: weight.clone() for name, weight in made.masters.items()}
    for _ in range(4):
        assert lm.update(made, GROUPS, "logp", lambda outputs, rows: outputs.logp * torch.nan).outcome == "not finite"
    with pytest.raises(UserError, match="not finite"):
        lm.update(made, GROUPS, "logp", lambda outputs, rows: outputs.logp * torch.inf)
    assert all(torch.equal(before[name], weight) for name, weight in made.masters.items())
    assert not tiny.moments(made).any()
    assert lm.update(made, GROUPS, "logp", likelihood).outcome == "applied"
