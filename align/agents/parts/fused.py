"""The fused back end of the agents' networks, which computes what `nn.Sequential` does in fewer calls.

The layers are so small that calling one, and recording it for autograd, costs as much as its arithmetic. Here
consecutive linear layers and their activations are one autograd node, with a hand-written backward pass. That saves 3%
to 8% of a step of DQN, TD3 or SAC. Every agent also runs without `fuse`, on plain torch modules.
"""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from align.system.activations import tanh_in_place
from align.system.products import linear, product, rectified
from align.system.torch_private import relu_backward, tanh_backward

NARROW_INPUT = 16  # with fewer inputs than this, a weight's gradient is found faster as its transpose


def fuse(module: nn.Module, differentiated_twice: Collection[nn.Module] = ()) -> None:
    """Replace each `nn.Sequential` within the module by a fused one, with the same parameters under the same names."""
    for name, child in list(module.named_children()):
        if type(child) is not nn.Sequential:
            fuse(child, differentiated_twice)
        elif child in differentiated_twice:
            setattr(module, name, TwiceDifferentiableSequential(*child))
        else:
            setattr(module, name, FusedSequential(*child))


def forward_frozen(network: nn.Module, x: Tensor) -> Tensor:
    """Return `network(x)` for a caller that will ask only for the gradient of `x`.

    Autograd skips the unwanted gradients of a plain network by itself, but the fused node has to be told.
    """
    if isinstance(network, FusedSequential):
        return network.forward(x, frozen=True)
    return network(x)


class FusedSequential(nn.Sequential):
    """Runs each stretch of linear layers and activations as one autograd node. It has no second derivative."""

    def __init__(self, *layers: nn.Module) -> None:
        super().__init__(*layers)
        self._stages = _group_into_stages(self)

    def forward(self, x: Tensor, frozen: bool = False) -> Tensor:
        """With `frozen`, the linear layers' parameters get no gradient."""
        recording = torch.is_grad_enabled()
        for stage in self._stages:
            if not isinstance(stage, _MLP):
                x = stage(x)
            elif not recording:
                x = stage.outputs(x)[-1]
            elif frozen:
                x = _MLPFunction.apply(x, stage)
            else:
                x = _MLPFunction.apply(x, stage, *stage.parameters)
        return x


class TwiceDifferentiableSequential(FusedSequential):
    """Is fused only where no gradient is recorded, so that its gradient can be differentiated again."""

    def forward(self, x: Tensor, frozen: bool = False) -> Tensor:
        if frozen or not torch.is_grad_enabled():
            return super().forward(x, frozen)
        for layer in _flattened(self):
            x = linear(x, layer.weight, layer.bias) if isinstance(layer, nn.Linear) else layer(x)
        return x


class _Activation(NamedTuple):
    linear_then_activate: Callable[[Tensor, Tensor, Tensor], Tensor]  # takes the input, the weight and the bias
    backward: Callable[[Tensor, Tensor], Tensor]  # takes the output's gradient and the output


def _linear_tanh(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return tanh_in_place(product(x, weight, bias))


_ACTIVATIONS: dict[type[nn.Module], _Activation] = {
    nn.ReLU: _Activation(rectified, relu_backward),
    nn.Tanh: _Activation(_linear_tanh, tanh_backward),
}


@dataclass
class _Layer:
    weight: Tensor
    bias: Tensor
    activation: _Activation | None = None


@dataclass
class _MLP:
    layers: list[_Layer] = field(default_factory=list)
    parameters: list[Tensor] = field(default_factory=list)  # each layer's weight, then its bias

    def append(self, layer: nn.Linear) -> None:
        self.layers.append(_Layer(layer.weight, layer.bias))
        self.parameters += [layer.weight, layer.bias]

    def outputs(self, x: Tensor) -> list[Tensor]:
        """Return the input, followed by every layer's output."""
        outputs = [x]
        for layer in self.layers:
            forward = product if layer.activation is None else layer.activation.linear_then_activate
            x = forward(x, layer.weight, layer.bias)
            outputs.append(x)
        return outputs


def _flattened(network: nn.Sequential) -> Iterator[nn.Module]:
    for layer in network:
        if type(layer) is nn.Sequential:
            yield from _flattened(layer)
        else:
            yield layer


def _group_into_stages(network: nn.Sequential) -> list[_MLP | nn.Module]:
    """Return the network's layers in order, with those that can be fused gathered into MLPs."""
    stages: list[_MLP | nn.Module] = []
    mlp = None
    for layer in _flattened(network):
        if isinstance(layer, nn.Linear):
            if mlp is None:
                mlp = _MLP()
                stages.append(mlp)
            mlp.append(layer)
        elif mlp is not None and mlp.layers[-1].activation is None and type(layer) in _ACTIVATIONS:
            mlp.layers[-1].activation = _ACTIVATIONS[type(layer)]
        else:
            stages.append(layer)
            mlp = None
    return stages


class _MLPFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, mlp: _MLP, *trained_parameters: Tensor) -> Tensor:
        outputs = mlp.outputs(x)
        ctx.layers = mlp.layers
        ctx.is_trained = bool(trained_parameters)
        ctx.save_for_backward(*outputs)
        return outputs[-1]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("A fused network has no second derivative. Name it in `differentiated_twice`.")
        outputs = ctx.saved_tensors
        batch_shape = gradient.shape[:-1]
        if len(batch_shape) != 1:
            gradient = gradient.reshape(-1, gradient.shape[-1])
            outputs = [output.reshape(-1, output.shape[-1]) for output in outputs]

        parameter_gradients: list[Tensor] = []
        for index in reversed(range(len(ctx.layers))):
            layer = ctx.layers[index]
            x = outputs[index]
            is_narrow = x.shape[1] < NARROW_INPUT
            if layer.activation is not None:
                gradient = layer.activation.backward(gradient, outputs[index + 1])
            if ctx.is_trained:
                weight_gradient = x.t().mm(gradient).t() if is_narrow else product(gradient.t(), x.t())
                parameter_gradients = [weight_gradient, gradient.sum(0), *parameter_gradients]
            if index > 0 and layer.weight.shape[0] == 1:  # with one output, the matrix product is an outer product
                gradient = gradient * layer.weight
            elif index > 0 or ctx.needs_input_grad[0]:
                transposed = layer.weight.t()
                gradient = product(gradient, transposed.contiguous() if is_narrow else transposed)

        input_gradient = gradient.view(*batch_shape, -1) if ctx.needs_input_grad[0] else None
        return input_gradient, None, *parameter_gradients
