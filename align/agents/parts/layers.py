"""Stacks of layers so small that calling one, and recording it for autograd, costs as much as its arithmetic."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from align.system.products import linear, product, rectified
from align.system.torch_private import relu_backward, tanh_backward

NARROW = 16  # inputs: with fewer, a weight's gradient is found faster as its transpose


def _squashed(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """On a CPU, NumPy's tanh takes a tenth of the time of torch's."""
    if not (x := product(x, weight, bias)).is_cpu:
        return x.tanh_()
    np.tanh(array := x.numpy(), out=array)
    return x


class Activation(NamedTuple):
    layer: Callable[[Tensor, Tensor, Tensor], Tensor]  # of the input, a matrix and a bias
    backward: Callable[[Tensor, Tensor], Tensor]  # from the output's gradient and the output


ACTIVATIONS: dict[type[nn.Module], Activation] = {
    nn.ReLU: Activation(rectified, relu_backward),
    nn.Tanh: Activation(_squashed, tanh_backward),
}


class Layers(nn.Sequential):
    """Each run of linear layers and activations is one node for autograd, which cannot be differentiated `twice`."""

    twice = False

    def forward(self, x: Tensor, held: bool = False) -> Tensor:
        """With `held`, no gradient is found for the linear layers' weights."""
        recording = torch.is_grad_enabled()
        if recording and self.twice and not held:
            for layer in self._leaves():
                x = linear(x, layer.weight, layer.bias) if isinstance(layer, nn.Linear) else layer(x)
            return x
        for run in self._runs:
            if not isinstance(run, _Run):
                x = run(x)
            elif recording:
                x = _Recorded.apply(x, run, *() if held else run.weights)
            else:
                x = run.outputs(x)[-1]
        return x

    def _leaves(self) -> Iterator[nn.Module]:
        for layer in self:
            yield from layer._leaves() if isinstance(layer, Layers) else [layer]

    @cached_property
    def _runs(self) -> list[Any]:
        runs: list[Any] = []
        for layer in self._leaves():
            last = runs[-1] if runs and isinstance(runs[-1], _Run) else None
            if isinstance(layer, nn.Linear):
                if last is None:
                    runs.append(last := _Run([], []))
                last.weights.extend([layer.weight, layer.bias])
                last.activations.append(None)
            elif last is not None and last.activations[-1] is None and type(layer) in ACTIVATIONS:
                last.activations[-1] = type(layer)
            else:
                runs.append(layer)
        return runs


class _Run(NamedTuple):
    weights: list[Tensor]  # each layer's matrix, then its bias
    activations: list[type[nn.Module] | None]

    def outputs(self, x: Tensor) -> list[Tensor]:
        """The input, and every layer's output."""
        found = [x]
        for place, kind in enumerate(self.activations):
            layer = product if kind is None else ACTIVATIONS[kind].layer
            found.append(layer(found[-1], self.weights[2 * place], self.weights[2 * place + 1]))
        return found


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, run: _Run, *trained: Tensor) -> Tensor:
        ctx.run, ctx.trained, outputs = run, bool(trained), run.outputs(x)
        ctx.save_for_backward(*outputs)
        return outputs[-1]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("Set `twice` on layers whose gradient is to be differentiated.")
        outputs, run, shape = ctx.saved_tensors, ctx.run, gradient.shape[:-1]
        if len(shape) != 1:
            gradient, *outputs = (x.reshape(-1, x.shape[-1]) for x in (gradient, *outputs))
        for_weights: list[Tensor] = []
        for place in reversed(range(len(run.activations))):
            if (kind := run.activations[place]) is not None:
                gradient = ACTIVATIONS[kind].backward(gradient, outputs[place + 1])
            x, weight = outputs[place], run.weights[2 * place]
            narrow = x.shape[1] < NARROW
            if ctx.trained:
                matrix = x.t().mm(gradient).t() if narrow else product(gradient.t(), x.t())
                for_weights[:0] = matrix, gradient.sum(0)
            if place and weight.shape[0] == 1:  # an outer product
                gradient = gradient * weight
            elif place or ctx.needs_input_grad[0]:
                gradient = product(gradient, weight.t().contiguous() if narrow else weight.t())
        return gradient.view(*shape, -1) if ctx.needs_input_grad[0] else None, None, *for_weights
