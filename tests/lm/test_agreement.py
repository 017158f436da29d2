"""The engine gives what stock eager Transformers gives."""

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from align import lm
from align.lm.budgets import micro_batches
from align.records import Group, Reply
from tests import tiny

PADDED = {"bloom", "mamba"}
CAUSAL = [name for name in tiny.ARCHITECTURES if name not in ("bert", "xglm")]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]

# The prompts share an opening. Id 1, which both pads and stops, is inside a prompt and inside a reply.
GROUPS = [
    Group([5, 6, 7, 1, 9, 10, 11, 12, 13], (Reply([20, 21, 22, 23, 24, 25, 26, 1]), Reply([30]), Reply([31, 1, 33]))),
    Group([5, 6], (Reply([40, 41, 42, 43, 44, 45, 46, 47, 48, 49, 50]),)),
    Group([5, 6, 60, 61, 62, 63, 64], (Reply([70, 71]), Reply([70, 72, 73]))),
]
ROWS = [(group.prompt, reply.ids) for group in GROUPS for reply in group.replies]


@pytest.fixture(scope="module", params=CAUSAL)
def folder(request, tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp(request.param, numbered=False), request.param)


def close(found, expected):
    torch.testing.assert_close(found.cpu(), expected, atol=1e-4, rtol=1e-4)


def test_only_models_that_need_it_are_padded_and_they_say_so(folder, capsys):
    assert (tiny.policy(folder).windows is None) == (folder.name in PADDED)
    assert ("runs on padded batches" in capsys.readouterr().err) == (folder.name in PADDED)


@pytest.mark.parametrize("device", DEVICES)
def test_log_probabilities_entropies_and_gradients(folder, device):
    ours, stock = tiny.policy(folder, trainable=True, device=device), tiny.stock(folder)
    ours.temperature = 0.7
    outputs = ours(GROUPS, "logp and entropy")
    weights = torch.randn(2, *outputs.mask.shape, generator=torch.Generator().manual_seed(0)) / 4
    (outputs.logp.cpu() * weights[0] + outputs.entropy.cpu() * weights[1]).sum().backward()

    for row, (prompt, reply) in enumerate(ROWS):
        logits = stock(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
        distribution = torch.distributions.Categorical(logits=logits / 0.7)
        expected = torch.stack([distribution.log_prob(torch.tensor(reply)), distribution.entropy()])
        close(torch.stack([outputs.logp, outputs.entropy])[:, row, : len(reply)], expected)
        assert outputs.mask[row].sum() == len(reply)
        (expected * weights[:, row, : len(reply)]).sum().backward()
    for (name, weight), expected in zip(ours.backbone.named_parameters(), stock.parameters(), strict=True):
        assert weight.grad is not None, name
        close(weight.grad, expected.grad)


@pytest.mark.parametrize("device", DEVICES)
def test_greedy_replies_and_the_samplers_log_probabilities(folder, device):
    ours, stock = tiny.policy(folder, device=device), tiny.stock(folder)
    prompts = [group.prompt for group in GROUPS]
    groups, sampled_logp = tiny.sample(ours, prompts, 1, 12, temperature=0.0)
    for prompt, group, logp in zip(prompts, groups, sampled_logp, strict=True):
        ids = list(prompt)
        for _ in range(12):
            ids.append(int(stock(torch.tensor([ids])).logits[0, -1].argmax()))
        assert group.replies[0].ids == ids[len(prompt) :]
        close(logp, tiny.stock_logp(stock, prompt, ids[len(prompt) :]))


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "gemma2", "bloom", "bert"])
def test_scores(architecture, tmp_path):
    tiny.write_model(tmp_path, architecture, labels=["score"], pad_token_id=2)
    stock = tiny.stock(tmp_path, transformers.AutoModelForSequenceClassification)
    expected = torch.cat([stock(torch.tensor([prompt + reply])).logits for prompt, reply in ROWS])
    close(lm.infer(tiny.scorer(tmp_path), GROUPS, "scores").scores, expected)


@pytest.fixture(scope="module")
def roles(tmp_path_factory):
    scorer = tiny.scorer(tiny.write_model(tmp_path_factory.mktemp("scorer"), "mistral", labels=["score"]))
    policy = tiny.policy(tiny.write_model(tmp_path_factory.mktemp("policy"), "mistral"))
    return {"logp": policy, "scores": scorer, "values": lm.critic_from(scorer)}


ids = st.lists(st.integers(0, 3), max_size=70)  # few tokens, so that prompts often share an opening
groups = st.builds(Group, ids.filter(bool), st.lists(st.builds(Reply, ids), min_size=1, max_size=4).map(tuple))


@given(
    batch=st.lists(groups, min_size=1, max_size=5),
    budget=st.sampled_from([1, 40, 4096]),
    wanted=st.sampled_from(["logp", "scores", "values"]),
)
def test_a_row_is_the_same_alone_and_in_any_batch(roles, batch, budget, wanted):
    model = roles[wanted]
    model.micro_tokens = budget
    together = getattr(lm.infer(model, batch, wanted, width=70), wanted)
    alone = [getattr(model([Group(g.prompt, (r,))], wanted, 70), wanted) for g in batch for r in g.replies]
    close(together, torch.cat(alone))


def test_a_value_is_the_score_of_the_text_before_its_token(roles):
    values = roles["values"]([Group([5, 6], (Reply([7, 8, 9]),))], "values").values[0]
    scores = roles["scores"]([Group([5, 6], (Reply([]), Reply([7]), Reply([7, 8])))], "scores").scores[:, 0]
    close(values, scores)


def test_log_probabilities_span_blocks(base_model):
    ours, stock = tiny.policy(base_model, trainable=True), tiny.stock(base_model)
    replies = torch.randint(200, (6, 200), generator=torch.Generator().manual_seed(0)).tolist()
    ours([Group([3], tuple(map(Reply, replies)))], "logp").logp.mean().backward()
    torch.stack([tiny.stock_logp(stock, [3], reply) for reply in replies]).mean().backward()
    close(ours.backbone.lm_head.weight.grad, stock.lm_head.weight.grad)


def test_a_model_whose_logits_we_do_not_understand_is_padded(base_model, monkeypatch):
    forward = transformers.GPT2LMHeadModel.forward

    def doubled(self, **inputs):
        outputs = forward(self, **inputs)
        outputs["logits"] = outputs.logits * 2
        return outputs

    monkeypatch.setattr(transformers.GPT2LMHeadModel, "forward", doubled)
    assert tiny.policy(base_model).windows is None


def test_bf16_stays_close_when_logits_sit_far_from_zero(tmp_path):
    model = tiny.stock(tiny.write_model(tmp_path, "gpt2", tie_word_embeddings=False))
    with torch.no_grad():
        model.transformer.ln_f.weight[0], model.transformer.ln_f.bias[0], model.lm_head.weight[:, 0] = 0, 100, -1
    model.save_pretrained(tmp_path)
    exact, rounded = (tiny.policy(tmp_path, dtype=dtype)(GROUPS, "logp") for dtype in (torch.float32, torch.bfloat16))
    assert (exact.logp - rounded.logp)[exact.mask].abs().mean() < 0.03  # bf16 counts in halves near 100


@pytest.mark.parametrize("device", DEVICES)
def test_a_model_that_is_probed_in_fp32_also_trains_in_bf16(folder, device):
    policy = tiny.policy(folder, trainable=True, dtype=torch.bfloat16, device=device)
    update = lm.update(lm.Optimiser(policy, torch.bfloat16, 1.0), GROUPS, "logp", lambda outputs, _: -outputs.logp)
    assert update.outcome == "applied"
    assert update.loss == pytest.approx(-float(tiny.policy(folder)(GROUPS, "logp").logp.sum()) / 28, rel=0.02)


def test_a_long_shared_opening_does_not_let_a_pass_grow_without_bound(roles):
    roles["logp"].micro_tokens, batch = 400, [Group([5] * 200 + [n], (Reply([7]),)) for n in range(60)]
    assert 2 < max(len(part) for part, _ in micro_batches(roles["logp"], batch)) < 8
