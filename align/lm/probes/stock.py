"""What the stock forward pass does: whether it runs on text, whether it is causal, and how it makes its logits."""

import math
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from align.errors import UserError, first_line
from align.lm.model import Model
from align.lm.probes.trials import (
    PROMPT_LENGTH,
    TOLERANCE,
    attempt,
    relative_error,
    stock_pass,
    token_error,
    trial_rows,
)
from align.stored.load_errors import quietly

LARGE_LOGITS = 16  # for the mean logit's distance from zero: beyond this, bf16 counts in eighths or worse
LONG_TRIAL_REPEATS = 22  # of a trial row, which then has over 128 tokens
AMPLIFIED_LOGITS = 64  # large enough for any cap on them to show
ONE_ROUNDING = {torch.float32: 1e-4, torch.bfloat16: 0.02, torch.float16: 0.005}  # as a relative error


def examine(model: Model, is_policy: bool) -> None:
    """Refuse a model that cannot take its role, and note the traits of one that can."""
    trunk = model.trunk
    name = trunk.pretrained.name
    rows = trial_rows(model)
    states = attempt(lambda: stock_pass(trunk.body, rows))
    if isinstance(states, Exception):
        raise UserError(f"{name} does not run on text alone: {first_line(states)}") from states
    if states.shape[:-1] != rows.shape:
        raise UserError(f"{name} does not give one state for each token of a text.")
    trunk.traits.hidden_size = states.shape[-1]
    trunk.traits.is_causal = _is_causal(model, rows, states[:, :PROMPT_LENGTH])
    if not is_policy:
        return
    if not trunk.traits.is_causal:
        raise UserError(f"{name} cannot write replies: each of its tokens sees the later ones, as an encoder's do.")
    trunk.traits.has_plain_output = True
    if attempt(lambda: _output_is_plain(model, rows, states)) is not True:
        trunk.traits.has_plain_output = False
        if isinstance(logits := attempt(lambda: stock_pass(trunk.stock, rows)), Exception):
            raise UserError(f"{name} does not run on text alone: {first_line(logits)}") from logits


def _is_causal(model: Model, rows: Tensor, prompt_states: Tensor) -> bool:
    """The rows' prompts must come out alike. Since a kernel may round by row, a doubt is settled by a second pass."""
    most = ONE_ROUNDING[model.trunk.dtype]
    if not token_error(model, prompt_states[1:], prompt_states[:-1]) > most:
        return True
    with_other_replies = stock_pass(model.trunk.body, rows.roll(1, 0))[:, :PROMPT_LENGTH]
    return not token_error(model, with_other_replies, prompt_states) > most


def refuse_if_no_gradient(model: Model) -> None:
    """Some architectures have no backward pass with dropout off. This one stops at the embeddings, so it is cheap."""
    embedded: list[Tensor] = []

    def track(_: object, __: object, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    with model.backbone.get_input_embeddings().register_forward_hook(track):
        states = stock_pass(model.trunk.body, trial_rows(model))
    if embedded and isinstance(error := attempt(lambda: torch.autograd.grad(states.sum(), embedded[0])), Exception):
        raise UserError(f"{model.trunk.pretrained.name} cannot be trained with dropout off: {first_line(error)}")


@torch.no_grad()
def refuse_if_16_bits_fail(model: Model) -> None:
    """A recurrence takes a long row in chunks, by code that the short probes in fp32 do not reach."""
    row = trial_rows(model)[:1].repeat(1, LONG_TRIAL_REPEATS)[:, : model.trunk.pretrained.context]
    if isinstance(error := attempt(lambda: stock_pass(model.trunk.body, row)), Exception):
        name, precision = model.trunk.pretrained.name, model.trunk.hardware.precision
        raise UserError(f"{name} does not run in {precision}: {first_line(error)}. Add --precision fp32.")


@torch.no_grad()
def overflows_fp16(model: Model) -> bool:
    """Return whether any layer's result is beyond fp16's range, as Gemma 3's are. The model may still be in fp32."""
    largest = [0.0]

    def note(_: object, __: object, output: object) -> None:
        if isinstance(output, Tensor) and output.numel():
            largest.append(float(output.float().abs().nan_to_num(math.inf).max()))

    body = model.trunk.body
    with ExitStack() as hooks, quietly():
        for layer in (*model.trunk.layers(), *(each for each in body.modules() if isinstance(each, nn.Linear))):
            hooks.enter_context(layer.register_forward_hook(note))
        attempt(lambda: stock_pass(body, trial_rows(model)))  # any other fault is for `examine` to tell
    return max(largest) > torch.finfo(torch.float16).max


def refuse_if_padding_shows(model: Model) -> None:
    """A token's result must not depend on how long its row is, or it would change with the batch."""
    rows = trial_rows(model)
    alone, within = (stock_pass(model.backbone, each)[:, :PROMPT_LENGTH] for each in (rows[:, :PROMPT_LENGTH], rows))
    if token_error(model, alone, within) > TOLERANCE[model.trunk.dtype]:
        raise UserError(f"{model.trunk.pretrained.name} gives a token other probabilities when more tokens follow it.")


def _output_is_plain(model: Model, rows: Tensor, states: Tensor) -> bool:
    """Return whether `Model.output_layer` makes the stock logits of the hidden states, small or large."""
    output = model.output_layer(temperature=1.0)
    logits = output.logits(states)
    factor = 2 ** max(0, round(math.log2(AMPLIFIED_LOGITS / float(logits.abs().max()))))
    with model.backbone.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: inputs[0] * factor):
        expected = stock_pass(model.backbone, rows)
    model.trunk.traits.large_logits = bool(logits.mean().abs() > LARGE_LOGITS)
    return relative_error(output.logits(states * factor), expected) <= ONE_ROUNDING[model.trunk.dtype]
