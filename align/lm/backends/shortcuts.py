"""Work that a CPU is spared in the packed layout."""

import inspect
from functools import cache
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

ROTATE = "apply_rotary_pos_emb"


def use_fast_rotary(backbone: nn.Module) -> None:
    module: Any
    for module in backbone.modules():
        module.__class__ = _with_fast_rotary(module.__class__)


@cache
def _with_fast_rotary(kind: Any) -> Any:
    """The layer's own code, calling our function in place of its file's, if the two agree. Other models keep theirs."""
    forward = inspect.unwrap(kind.forward)
    if ROTATE not in forward.__code__.co_names or not _agrees(stock := forward.__globals__.get(ROTATE)):
        return kind

    def rotate(*arguments: Any, **keywords: Any) -> Any:
        return stock(*arguments, **keywords) if keywords or len(arguments) != 4 else _rotate(*arguments)

    names = forward.__globals__ | {ROTATE: rotate}
    ours = FunctionType(forward.__code__, names, None, forward.__defaults__, forward.__closure__)
    ours.__kwdefaults__ = forward.__kwdefaults__
    return type(kind.__name__, (kind,), {"forward": ours})


def _agrees(stock: Any) -> bool:
    """Some models pair neighbouring numbers, and some turn one tensor at a time."""
    query, key = torch.arange(48.0).sin().view(2, 1, 1, 3, 8)
    angles = torch.arange(12.0).view(1, 3, 4).repeat(1, 1, 2)
    arguments = query, key, angles.cos(), angles.sin()
    try:
        return torch.allclose(torch.cat(stock(*arguments)), torch.cat(_rotate(*arguments)), atol=1e-6)
    except Exception:  # it takes other arguments, and may object in any way
        return False


def _rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    """A product swaps the halves, and exactly. A CPU does not vectorise over slices as short as half a head."""
    size, rest = cos.shape[-1], query.shape[-1] - cos.shape[-1]
    cos, sin, swap = cos[:, :, None], sin[:, :, None], _swap(size, rest, query.dtype)
    if rest:
        cos, sin = nn.functional.pad(cos, (0, rest), value=1.0), nn.functional.pad(sin, (0, rest))
    sides = query.transpose(1, 2), key.transpose(1, 2)
    return tuple(torch.addcmul(x * cos, x @ swap, sin).to(x.dtype).transpose(1, 2) for x in sides)


@cache
def _swap(size: int, rest: int, dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):
        ones = torch.ones(size // 2, dtype=dtype)
        return nn.functional.pad(ones.diag(size // 2) - ones.diag(-(size // 2)), (0, rest, 0, rest))


def plain_last_block(layers: list[nn.Module]) -> nn.Module | None:
    """The last layer's feed-forward block, if it is of the usual kind: a mixture of experts may look across tokens."""
    block: Any = getattr(layers[-1], "mlp", None) if layers else None
    stock = type(block).__module__.startswith("transformers.models.") and type(block).__name__.endswith("MLP")
    plain = stock and len(inspect.signature(block.forward).parameters) == 1
    return block if plain and not any("expert" in name for name, _ in block.named_modules()) else None


class NeededRows:
    """Runs the last layer's feed-forward block only at the `places` that are read. No other place depends on it."""

    def __init__(self, block: nn.Module) -> None:
        self.places: Tensor | None = None
        block.register_forward_pre_hook(self._gather)
        block.register_forward_hook(self._spread)

    def _gather(self, _: nn.Module, inputs: tuple[Tensor]) -> tuple[Tensor]:
        self._shape = inputs[0].shape
        return inputs if self.places is None else (inputs[0].index_select(1, self.places),)

    def _spread(self, _: nn.Module, __: Any, output: Tensor) -> Tensor:
        return output if self.places is None else output.new_zeros(self._shape).index_copy(1, self.places, output)
