import json

import pytest
import torch

from align import UserError, lm
from tests import tiny

PROMPTS = [[5, 6, 7, 8, 9], [10], [5, 6, 11], [10]]


@pytest.fixture(scope="module", params=["mistral", "bloom"])
def folder(request, tmp_path_factory):
    """Its checkpoint asks for every narrowing of the distribution that there is."""
    folder = tiny.write_model(tmp_path_factory.mktemp("model"), request.param)
    shipped = {"do_sample": True, "top_k": 2, "top_p": 0.1, "temperature": 0.1, "repetition_penalty": 5.0}
    (folder / "generation_config.json").write_text(json.dumps(shipped | {"eos_token_id": 1, "no_repeat_ngram_size": 1}))
    return folder


def test_draws_follow_the_full_distribution_at_the_temperature(folder):
    policy, count = tiny.policy(folder, micro_tokens=4096), 4000
    policy.temperature = 1.5
    evenly = (torch.arange(count) + 0.5).view(1, count, 1) / count
    (group,) = lm.sample(policy, [PROMPTS[0]], evenly, lambda ids: False).groups
    shares = (
        torch.tensor([reply.ids[0] for reply in group.replies]).bincount(minlength=policy.config.vocab_size) / count
    )
    expected = (tiny.stock(folder)(torch.tensor(PROMPTS[:1])).logits[0, -1] / 1.5).softmax(0)
    assert (shares - expected).abs().max() <= 1.01 / count


def test_replies_do_not_depend_on_waves_and_a_pass_agrees_with_the_sampler(folder):
    uniforms = torch.rand(4, 3, 20, generator=torch.Generator().manual_seed(0))

    def stop(ids):
        return ids[-1] % 9 == 0

    policy = tiny.policy(folder)
    together, apart = (
        lm.sample(policy, PROMPTS, uniforms, stop),
        lm.sample(tiny.policy(folder, micro_tokens=1), PROMPTS, uniforms, stop),
    )
    assert together.groups == apart.groups
    torch.testing.assert_close(together.logp, lm.infer(policy, together.groups, "logp").logp, atol=1e-4, rtol=0)
    replies = [reply for group in together.groups for reply in group.replies]
    assert len({len(reply.ids) for reply in replies}) > 4
    for reply in replies:
        assert reply.ended == stop(reply.ids)
        assert reply.ended or len(reply.ids) == 20
        assert all(token % 9 for token in reply.ids[:-1])


def test_a_prompt_is_read_once_and_finished_rows_are_dropped(base_model):
    policy, shapes = tiny.policy(base_model), []
    policy.backbone.base_model.wte.register_forward_pre_hook(lambda _, inputs: shapes.append(tuple(inputs[0].shape)))
    uniforms = torch.rand(1, 16, 30, generator=torch.Generator().manual_seed(0))
    lm.sample(policy, [PROMPTS[0]], uniforms, lambda ids: ids[-1] % 4 == 0)
    assert shapes[0] == (1, 5)
    assert shapes[-1][0] < 4


def test_broken_weights_are_an_error(base_model):
    policy = tiny.policy(base_model)
    policy.backbone.lm_head.weight[3] = torch.nan
    with pytest.raises(UserError, match="not finite"):
        lm.sample(policy, PROMPTS, torch.zeros(4, 1, 2), lambda ids: False)
