"""The CPU's shortcuts are taken, and leave no trace. test_agreement.py holds their results to the stock model's."""

import pytest
import torch
from transformers.models.cohere import modeling_cohere

from align import lm, products
from align.lm import shortcuts
from align.records import Group, Reply
from tests import tiny

GROUPS = [Group([5, 6, 7, 8, 9], (Reply([20, 21]), Reply([30]))), Group([5, 6, 10], (Reply([40, 41, 42]),))]
WIDE = {"hidden_size": 256, "num_attention_heads": 8, "initializer_range": 0.05}  # enough to be worth arranging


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
def test_arranged_weights_give_the_stock_gradient_and_never_outlive_an_update(architecture, tmp_path):
    folder = tiny.write_model(tmp_path, architecture, **WIDE)
    policy, stock, arranged = tiny.policy(folder, trainable=True), tiny.stock(folder), []
    optimiser = lm.Optimiser(policy, torch.float32, max_grad_norm=1e9)
    optimiser.set_rate(1e-2)

    def loss(outputs, _):
        arranged.extend(m for m in policy.modules() if getattr(m, "arranged", None) is not None)
        return -outputs.logp

    lm.update(optimiser, GROUPS, "logp", loss)
    torch.cat([-tiny.stock_logp(stock, g.prompt, r.ids) for g in GROUPS for r in g.replies]).mean().backward()
    expected = torch.cat([weight.grad.flatten() for weight in stock.parameters()])
    torch.testing.assert_close(tiny.moments(optimiser) * 10, expected, atol=1e-4, rtol=1e-4)
    assert arranged
    assert all(layer.arranged is None for layer in arranged)

    stock.load_state_dict(policy.backbone.state_dict())
    after = lm.infer(policy, GROUPS[1:], "logp").logp[0]
    torch.testing.assert_close(after, tiny.stock_logp(stock, [5, 6, 10], [40, 41, 42]), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_pass_with_nothing_to_read_gives_no_gradient(dtype, tmp_path):
    policy = tiny.policy(tiny.write_model(tmp_path, "gpt2", **WIDE), trainable=True, dtype=dtype)
    update = lm.update(
        lm.Optimiser(policy, dtype, 1.0), [Group([5, 6], (Reply([]),))], "logp", lambda o, _: o.logp, width=1
    )
    assert (update.outcome, update.grad_norm) == ("applied", 0)
