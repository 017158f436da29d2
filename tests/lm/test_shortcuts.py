"""The CPU's shortcuts are taken, and leave no trace. test_agreement.py holds their results to the stock model's."""

from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.models.cohere import modeling_cohere

from align import lm
from align.lm import logprobs
from align.lm.backends import shortcuts
from align.lm.budgets import micro_batches
from align.lm.layouts import attention, rectangles
from align.records import Group, Reply
from align.system import products
from tests import tiny

GROUPS = [Group([5, 6, 7, 8, 9], (Reply([20, 21]), Reply([30]))), Group([5, 6, 10], (Reply([40, 41, 42]),))]
WIDE = {"hidden_size": 256, "num_attention_heads": 8, "initializer_range": 0.05}  # enough to be worth arranging

texts = st.builds(
    lambda first, size: [5, *range(first, first + size)], st.integers(6, 8), st.sampled_from([0, 3, 40, 95])
)
groups = st.builds(
    lambda a, b, replies: Group(a + b[:60], tuple(map(Reply, replies))),
    texts,
    texts,
    st.lists(texts, min_size=1, max_size=3),
)


@pytest.mark.parametrize("architecture", ["llama", "gpt_neox", "qwen3"])
def test_the_fast_rotation_reaches_our_model_and_no_other(architecture, tmp_path):
    folder = tiny.write_model(tmp_path, architecture)

    def ours(model):
        return sum(type(module).__module__ == shortcuts.__name__ for module in model.modules())

    assert (ours(tiny.policy(folder)), ours(tiny.stock(folder))) == (2, 0)


def test_a_model_that_turns_neighbouring_numbers_keeps_its_own_rotation():
    assert shortcuts._with_fast_rotary(modeling_cohere.CohereAttention) is modeling_cohere.CohereAttention


def test_the_last_block_runs_only_where_it_is_read(tmp_path):
    scorer, rows = tiny.scorer(tiny.write_model(tmp_path, labels=["score"])), []
    scorer.trunk.layers()[-1].mlp.up_proj.register_forward_pre_hook(lambda _, x: rows.append(x[0].shape[1]))
    lm.infer(scorer, GROUPS, "scores")
    assert rows == [3]


@pytest.mark.skipif(not products.USABLE, reason="needs oneDNN")
@pytest.mark.parametrize("architecture", ["gpt2", "gpt_neox"])
def test_arranged_weights_give_the_stock_probabilities_and_never_outlive_sampling(architecture, tmp_path):
    folder = tiny.write_model(tmp_path, architecture, **WIDE)
    policy, stock, arranged = tiny.policy(folder), tiny.stock(folder), []

    def stop(_):
        arranged.extend(m for m in policy.modules() if getattr(m, "arranged", None) is not None)
        return False

    samples = lm.sample(policy, [[5, 6, 10]], torch.full((1, 1, 4), 0.4), stop)
    expected = tiny.stock_logp(stock, [5, 6, 10], samples.groups[0].replies[0].ids)
    torch.testing.assert_close(samples.logp[0], expected, atol=1e-4, rtol=1e-4)
    assert arranged
    assert all(layer.arranged is None for layer in arranged)


@pytest.mark.parametrize("architecture", ["gpt2", "gpt_neox"])
def test_an_update_after_sampling_has_the_stock_gradient_and_later_passes_see_it(architecture, tmp_path):
    folder = tiny.write_model(tmp_path, architecture, **WIDE)
    policy, stock = tiny.policy(folder, trainable=True), tiny.stock(folder)
    optimiser = lm.Optimiser(policy, torch.float32, max_grad_norm=1e9)
    optimiser.set_rate(1e-2)

    lm.sample(policy, [[5, 6, 10]], torch.full((1, 1, 4), 0.4), lambda _: False)
    lm.update(optimiser, GROUPS, "logp", lambda outputs, _: -outputs.logp)
    torch.cat([-tiny.stock_logp(stock, g.prompt, r.ids) for g in GROUPS for r in g.replies]).mean().backward()
    expected = torch.cat([weight.grad.flatten() for weight in stock.parameters()])
    torch.testing.assert_close(tiny.moments(optimiser) * 10, expected, atol=1e-4, rtol=1e-4)

    stock.load_state_dict(policy.backbone.state_dict())
    after = lm.infer(policy, GROUPS[1:], "logp").logp[0]
    torch.testing.assert_close(after, tiny.stock_logp(stock, [5, 6, 10], [40, 41, 42]), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("architecture", ["gpt2", "mistral"])
@given(batch=st.lists(groups, min_size=1, max_size=3))
@settings(max_examples=10)
def test_attention_by_products_gives_the_stock_results_and_gradients(architecture, batch, tmp_path_factory):
    """Only bf16 takes that path, and only fp32 can show that it is exact. Long rows have pieces and filler."""
    folder = tiny.write_model(tmp_path_factory.mktemp("model"), architecture)
    policy, stock = tiny.policy(folder, trainable=True), tiny.stock(folder)
    with patch.object(attention.Layer, "suits_products", return_value=True):
        outputs = policy(batch, "logp")
    found, expected = (
        outputs.logp[outputs.mask],
        [tiny.stock_logp(stock, g.prompt, r.ids) for g in batch for r in g.replies],
    )
    torch.testing.assert_close(found, torch.cat(expected), atol=1e-4, rtol=1e-4)
    gradients = [
        torch.autograd.grad(logp.mean(), list(model.parameters()))
        for logp, model in ((found, policy), (torch.cat(expected), stock))
    ]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_an_odd_vocabulary_is_filled_out_without_changing_a_gradient():
    dice = torch.Generator().manual_seed(0)
    hidden, weight = (torch.randn(shape, generator=dice).double().requires_grad_() for shape in ((5, 8), (37, 8)))
    layer, targets = logprobs.OutputLayer(weight, centred=True), torch.tensor([0, 36, 7, 7, 20])
    assert len(layer.matrix) == 64
    stock = torch.distributions.Categorical(logits=hidden @ weight.T)
    found, expected = (
        (logp.float(), entropy.float(), *torch.autograd.grad((logp + entropy.sin()).sum(), (hidden, weight)))
        for logp, entropy in (
            logprobs.token_logprobs(layer, hidden, targets, True),
            (stock.log_prob(targets), stock.entropy()),
        )
    )
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5)


def test_very_unequal_segments_take_a_bounded_number_of_calls():
    segments = [rectangles.Segment(range(size), [0] * (size + 900 * (size % 2))) for size in range(50, 190)]
    calls = rectangles._calls(segments, rectangles.CALL_COST["cpu"])
    assert 1 < len(calls) <= rectangles.MOST_CALLS
    assert sum(map(len, calls)) == len(segments)


def test_a_tight_order_saves_a_pass(chat_model):
    policy = tiny.policy(chat_model, micro_tokens=100)
    batch = [Group([first] * size, (Reply([7]),)) for first, size in enumerate((39, 39, 59, 59))]
    order = lm.tight_order(policy, batch, keeps_logits=False)
    assert sorted(order) == [0, 1, 2, 3]
    assert [len(list(micro_batches(policy, each))) for each in (batch, [batch[index] for index in order])] == [3, 2]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_pass_with_nothing_to_read_gives_no_gradient(dtype, tmp_path):
    policy = tiny.policy(tiny.write_model(tmp_path, "gpt2", **WIDE), trainable=True, dtype=dtype)
    update = lm.update(
        lm.Optimiser(policy, dtype, 1.0), [Group([5, 6], (Reply([]),))], "logp", lambda o, _: o.logp, width=1
    )
    assert (update.outcome, update.grad_norm) == ("applied", 0)
