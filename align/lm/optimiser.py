"""AdamW on fp32 master weights. In bf16 alone, an update under 1/256 of a weight would round away."""

from typing import Any

import torch
from torch import Tensor

from align.errors import UserError
from align.lm.model import Model

MAX_REJECTED = 5  # steps in a row that are not finite, before the run stops


class Optimiser:
    """Takes over a model's weights as its masters, and leaves the model in `dtype`. Scalar heads stay in fp32."""

    def __init__(self, model: Model, dtype: torch.dtype, max_grad_norm: float) -> None:
        self.model, self.max_grad_norm, self.rejected = model, max_grad_norm, 0
        self.masters: dict[str, Tensor] = {}
        self._lowered: dict[Tensor, Tensor] = {}  # a weight in low precision, and its master
        in_head = set(model.head.parameters()) if model.head is not None else set()
        for name, weight in model.named_parameters():
            if dtype == torch.float32 or weight in in_head:
                self.masters[name] = weight
            else:
                self.masters[name] = self._lowered[weight] = weight.detach().float()
                weight.register_post_accumulate_grad_hook(self._collect)
        model.lower(dtype)
        self._adam = torch.optim.AdamW(self.masters.values(), lr=0.0, weight_decay=0.0, fused=True)

    def set_rate(self, rate: float) -> None:
        self._adam.param_groups[0]["lr"] = rate

    def _collect(self, weight: Any) -> None:
        """Micro-batches add up in fp32."""
        master = self._lowered[weight]
        master.grad = weight.grad.float() if master.grad is None else master.grad.add_(weight.grad)
        weight.grad = None

    @torch.no_grad()
    def step(self, loss: Tensor) -> tuple[float, bool]:
        """Clip and apply the gradients, if they and the loss are finite. Returns their norm, and whether they were."""
        gradients = [master.grad.reshape(-1) for master in self.masters.values() if master.grad is not None]
        norm = torch.stack([gradient.dot(gradient) for gradient in gradients]).sum().sqrt()
        finite = bool(norm.isfinite() & loss.isfinite())
        self.rejected = 0 if finite else self.rejected + 1
        if finite:
            # The fused kernel divides by this as it reads the gradients, which saves a pass over them.
            self._adam.grad_scale = (norm / self.max_grad_norm).clamp(min=1.0)  # type: ignore[attr-defined]
            self._adam.step()
            self._lower()
        self.discard()
        if self.rejected >= MAX_REJECTED:
            raise UserError(
                f"{MAX_REJECTED} updates in a row were not finite, and none was applied. "
                "Try a lower --learning-rate, or --precision fp32."
            )
        return float(norm), finite

    def discard(self) -> None:
        self._adam.zero_grad()

    @torch.no_grad()
    def _lower(self) -> None:
        for weight, master in self._lowered.items():
            weight.copy_(master)

    def backbone_weights(self) -> dict[str, Tensor]:
        """The stock model's state, with the masters in place of their rounded copies."""
        state = self.model.backbone.state_dict(keep_vars=True)
        return {name: self._lowered.get(tensor, tensor).detach() for name, tensor in state.items()}

    def weights(self) -> dict[str, Tensor]:
        return {name: master.detach() for name, master in self.masters.items()}

    @torch.no_grad()
    def load_weights(self, weights: dict[str, Tensor]) -> None:
        for name, master in self.masters.items():
            master.copy_(weights[name])
        self._lower()

    def state_dict(self) -> dict[str, Any]:
        """By parameter name, and free of device and precision."""
        return {
            "weights": self.weights(),
            "rejected": self.rejected,
            "adam": {
                name: self._adam.state[master] for name, master in self.masters.items() if master in self._adam.state
            },
        }

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.load_weights(state["weights"])
        self.rejected = state["rejected"]
        for name, master in self.masters.items():
            if name in state["adam"]:
                self._adam.state[master] = {
                    key: value.to(master.device, copy=True) for key, value in state["adam"][name].items()
                }
