"""AdamW on fp32 master weights. In bf16 alone, an update under 1/256 of a weight would round away."""

from dataclasses import asdict
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from align.errors import UserError
from align.lm.loss_scale import LossScale
from align.lm.model import Model
from align.lm.weights.precision import lower_untrained, stays_in_fp32
from align.lm.weights.sharding import fill, local, sharded_like
from align.stored.architecture import without_towers
from align.system import processes
from align.system.shards import is_sharded
from align.system.torch_private import divide_gradients_by

MAX_REJECTED = 5  # steps in a row that are not finite, before the run stops


class Optimiser:
    """Takes over a model's trained weights as its masters, and leaves the model in `dtype`. Scalar heads stay in fp32.

    Gradients and moments are allocated once, here. Fresh memory costs more than the arithmetic on it.
    """

    def __init__(self, model: Model, dtype: torch.dtype, max_grad_norm: float) -> None:
        self.model = model
        self.max_grad_norm = max_grad_norm
        self.rejected = 0  # steps in a row that were not finite
        self._loss_scale = LossScale() if dtype == torch.float16 else None
        self._weights = {name: model.get_parameter(name) for name in model.trained}
        self.masters: dict[str, Tensor] = {}  # or this process's part of each
        self._master_of: dict[Tensor, Tensor] = {}  # of each weight that is in low precision
        in_fp32 = stays_in_fp32(model, dtype)
        for name, weight in self._weights.items():
            if is_sharded(weight):
                self.masters[name] = local(weight.detach())
            elif dtype == torch.float32 or weight in in_fp32:
                self.masters[name] = weight
            else:
                self.masters[name] = self._master_of[weight] = weight.detach().float()
                weight.data = weight.data.to(dtype)
                self._accumulate_in(self.masters[name], weight.requires_grad_(True))
        lower_untrained(model, dtype, in_fp32)

        unsharded = [self.masters[name] for name, weight in self._weights.items() if not is_sharded(weight)]
        sizes = [master.numel() for master in unsharded]
        self._gradients = torch.zeros(sum(sizes), device=model.device)
        for master, gradient in zip(unsharded, self._gradients.split(sizes), strict=True):
            master.grad = gradient.view_as(master)
        if model.backend.sparse_embedding_gradients:
            self._use_sparse_embedding_gradients()
        self._adam = torch.optim.AdamW(self.masters.values(), lr=0.0, weight_decay=0.0, fused=True)
        for master in self.masters.values():
            moments = {"exp_avg": torch.zeros_like(master), "exp_avg_sq": torch.zeros_like(master)}
            self._adam.state[master] = {"step": master.new_zeros(()), **moments}

    def _accumulate_in(self, master: Tensor, weight: Tensor) -> None:
        """Have each micro-batch's gradient of a low-precision weight added to its master's, in fp32."""
        hook = partial(_add_gradient, master, self.model.backend.accumulation_numbers)
        weight.register_post_accumulate_grad_hook(hook)

    def _use_sparse_embedding_gradients(self) -> None:
        trunk = self.model.trunk
        embedding, output = trunk.stock.get_input_embeddings(), trunk.stock.get_output_embeddings()
        if trunk.sharded or not (isinstance(embedding, nn.Embedding) and embedding.weight.requires_grad):
            return
        embedding.sparse = True
        if output is not None and output.weight is embedding.weight:  # autograd would add the two in a third matrix
            trunk.output_alias = output.weight.detach().requires_grad_()
            if output.weight in self._master_of:
                self._accumulate_in(self._master_of[output.weight], trunk.output_alias)
            else:
                trunk.output_alias.grad = output.weight.grad

    def set_rate(self, rate: float) -> None:
        self._adam.param_groups[0]["lr"] = rate

    def backward(self, loss: Tensor) -> None:
        (loss if self._loss_scale is None else loss * self._loss_scale.value).backward()

    @torch.no_grad()
    def step(self, loss: Tensor) -> tuple[float, Literal["applied", "not finite", "overflow"]]:
        """Clip and apply the gradients, if they and the loss are finite. Returns their norm, and the outcome.

        After an overflow in fp16 the loss scale is lower, and the passes should be made again.
        """
        scale = 1.0 if self._loss_scale is None else self._loss_scale.value
        squares = _squared_norm(processes.add_up(self._gradients))
        if self.model.trunk.sharded:
            parts = torch.zeros_like(squares)
            for name, weight in self._weights.items():
                if is_sharded(weight) and weight.grad is not None:
                    self.masters[name].grad = gradient = local(weight.grad)
                    parts += _squared_norm(gradient)
            squares += processes.add_up(parts)
        norm = squares.sqrt() / scale
        finite = bool(norm.isfinite() & loss.isfinite())
        if self._loss_scale is not None and finite:
            self._loss_scale.count_good_step()
        elif self._loss_scale is not None and loss.isfinite() and self._loss_scale.lower():
            self.discard()
            return float(norm), "overflow"
        self.rejected = 0 if finite else self.rejected + 1
        if finite:
            divide_gradients_by(self._adam, scale * (norm / self.max_grad_norm).clamp(min=1.0))
            self._adam.step()
            self._copy_masters_to_model()
        self.discard()
        if self.rejected >= MAX_REJECTED:
            raise UserError(
                f"{MAX_REJECTED} updates in a row were not finite, and none was applied. "
                "Try a lower --learning-rate, or --precision fp32."
            )
        return float(norm), "applied" if finite else "not finite"

    @torch.no_grad()
    def take_back(self, share: float) -> None:
        """Undo this share of the last step. Adam's moments say what that was, so no copy of the weights is needed."""
        settings = self._adam.param_groups[0]
        first_decay, second_decay = settings["betas"]
        steps = torch.stack([self._adam.state[master]["step"] for master in self.masters.values()]).tolist()
        for master, step in zip(self.masters.values(), steps, strict=True):
            if step == 0:  # it has never had a gradient
                continue
            state = self._adam.state[master]
            root = (state["exp_avg_sq"] / (1 - second_decay**step)).sqrt_().add_(settings["eps"])
            master.addcdiv_(state["exp_avg"], root, value=share * settings["lr"] / (1 - first_decay**step))
        self._copy_masters_to_model()

    def discard(self) -> None:
        self._gradients.zero_()
        for name, weight in self._weights.items():
            if is_sharded(weight):
                weight.grad = self.masters[name].grad = None

    @torch.no_grad()
    def _copy_masters_to_model(self) -> None:
        for weight, master in self._master_of.items():
            weight.copy_(master)

    def weights(self) -> dict[str, Tensor]:
        """Return the masters. Those of a sharded model stay sharded."""
        return {name: sharded_like(master.detach(), self._weights[name]) for name, master in self.masters.items()}

    @torch.no_grad()
    def load_weights(self, weights: dict[str, Any]) -> None:
        own = self.weights()
        for name, weight in self._by_own_name(weights).items():
            fill(own[name], weight)
        self._copy_masters_to_model()

    def _moments(self) -> dict[str, dict[str, Tensor]]:
        return {
            name: {
                key: value if key == "step" else sharded_like(value, self._weights[name])
                for key, value in self._adam.state[master].items()
            }
            for name, master in self.masters.items()
        }

    def state_dict(self) -> dict[str, Any]:
        """Return the state by parameter name. Once stored, it is free of device, precision and number of processes."""
        state = {"weights": self.weights(), "rejected": self.rejected, "adam": self._moments()}
        return state if self._loss_scale is None else state | {"loss_scale": asdict(self._loss_scale)}

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.load_weights(state["weights"])
        self.rejected = state["rejected"]
        if self._loss_scale is not None and "loss_scale" in state:  # the run may have begun on another device
            self._loss_scale = LossScale(**state["loss_scale"])
        own = self._moments()
        for name, saved in self._by_own_name(state["adam"]).items():
            for key, value in own[name].items():
                fill(value, saved[key])

    def _by_own_name(self, stored: dict[str, Any]) -> dict[str, Any]:
        """Return what a checkpoint holds for each master.

        Format 1 may name a multimodal model's weights as its text model alone does, and may hold other towers'
        weights, which never changed. It has no adapters on experts, and those then start afresh.
        """
        found = {}
        for name in self.masters:
            stored_name = name if name in stored else without_towers(name)
            if stored_name in stored or ".lora_" not in name:
                found[name] = stored[stored_name]
        return found


def _add_gradient(master: Any, numbers_at_once: int, weight: Any) -> None:
    total, gradient = master.grad, weight.grad
    weight.grad = None
    if gradient.is_sparse:
        total.add_(gradient.float())
        return
    size = min(numbers_at_once, total.numel())
    for sums, part in zip(total.view(-1).split(size), gradient.reshape(-1).split(size), strict=True):
        sums.add_(part)


def _squared_norm(gradient: Tensor) -> Tensor:
    """Add the squares up in parts, since one fp32 sum over a whole model would lose its small terms."""
    return torch.stack([part.dot(part) for part in gradient.reshape(-1).split(2**22)]).sum()
