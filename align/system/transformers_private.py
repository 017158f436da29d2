"""Every use of Transformers beyond its public interface. pyproject.toml bounds the versions that allow it."""

from typing import Any


def attention_implementation(config: Any) -> str:
    return config._attn_implementation


def set_attention_implementation(config: Any, name: str) -> None:
    """The public setter declines for models that it does not know to support it. Our probe tests that instead."""
    config._attn_implementation = name


def template_environment(source: str) -> Any:
    """The Jinja sandbox in which Transformers runs this chat template."""
    from transformers.utils.chat_template_utils import _compile_jinja_template

    return _compile_jinja_template(source).environment


def find_file(model: str, name: str) -> str | None:
    """The path of one of a model's files, or None if it has no such file."""
    from transformers.utils import cached_file

    return cached_file(model, name, _raise_exceptions_for_missing_entries=False)
