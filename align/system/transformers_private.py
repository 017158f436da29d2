"""Every use of Transformers beyond its public interface. pyproject.toml bounds the versions that allow it."""

import copy
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


def attention_implementation(config: Any) -> str:
    return config._attn_implementation


def set_attention_implementation(config: Any, name: str) -> None:
    """The public setter declines for models that it does not know to support it. Our probe tests that instead."""
    config._attn_implementation = name


def read_config(source: str, trusted: bool) -> Any:
    """A model's config, without the kernels that it may name, which would be fetched from the hub and run."""
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(source, trust_remote_code=trusted)
    config._attn_implementation = config._experts_implementation = None
    return config


def forget_stored_form(stock: Any) -> None:
    """Saving undoes what loading did to the weights. Transformers 5.17 would undo their unpacking too, and wrongly."""
    for module in stock.modules():
        vars(module).pop("_weight_conversions", None)


def template_environment(source: str) -> Any:
    """The Jinja sandbox in which Transformers runs this chat template."""
    from transformers.utils.chat_template_utils import _compile_jinja_template

    return _compile_jinja_template(source).environment


def find_file(model: str, name: str) -> str | None:
    """The path of one of a model's files, or None if it has no such file."""
    from transformers.utils import cached_file

    return cached_file(model, name, _raise_exceptions_for_missing_entries=False)


def kept_in_fp32(stock: Any, dtype: Any) -> set[str]:
    """The names of the weights and buffers that stay in fp32 when Transformers loads this model in `dtype`."""
    import torch

    with torch.device("meta"):
        twin = stock._from_config(copy.deepcopy(stock.config), dtype=dtype, attn_implementation="eager")
    patterns = [pattern.replace("*", ".*") for pattern in twin._get_dtype_plan(dtype)]
    tensors = [*twin.named_parameters(remove_duplicate=False), *twin.named_buffers(remove_duplicate=False)]
    return {
        name
        for name, tensor in tensors
        if tensor.dtype == torch.float32 or any(re.search(pattern, name) for pattern in patterns)
    }


def never_quantised(stock: Any) -> list[str]:
    """Patterns for the paths of the layers that Transformers leaves as they are when it quantises this model."""
    found = (getattr(module, "_keep_in_fp32_modules", None) or () for module in stock.modules())
    return sorted({pattern.replace("*", ".*") for patterns in found for pattern in patterns})


@contextmanager
def matrices_as_stored(wanted: Any) -> Iterator[set[Any]]:
    """Within the block, Transformers does not convert a matrix to the `wanted` dtype, so it stays a view of its file.

    Yields a set, which gains the dtype in which each tensor that is to have that one was stored.
    """
    from transformers import core_model_loading

    convert = core_model_loading._materialize_copy
    stored_dtypes = set()

    def unless_a_matrix(tensor: Any, device: Any = None, dtype: Any = None) -> Any:
        tensor = tensor[...]
        if wanted is not None and dtype == wanted and tensor.is_floating_point():
            stored_dtypes.add(tensor.dtype)
            if tensor.ndim > 1:
                return tensor
        return convert(tensor, device, dtype)

    core_model_loading._materialize_copy = unless_a_matrix
    try:
        yield stored_dtypes
    finally:
        core_model_loading._materialize_copy = convert


def experts_activation(experts: Any, projected: Any) -> Any:
    """What a mixture's experts do between their two matrices."""
    return experts._apply_gate(projected) if experts.has_gate else experts.act_fn(projected)


def experts_output_norm(experts: Any, results: Any, expert_numbers: Any) -> Any:
    """What they do after the second, which for most is nothing."""
    if getattr(experts, "has_post_expert_norm", False):
        return experts._apply_post_expert_norm(results, expert_numbers)
    return results
