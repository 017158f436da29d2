"""Where a LoRA run's weights came from, so that they can be loaded without rounding its update away.

An adapter moves most weights by less than bf16 can tell apart. Its merged model is right only in fp32, and in bf16 it
must run as it was trained: as its base, with the adapter beside it.
"""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from align.errors import UserError
from align.options.stored import IN_4BIT, SETTINGS_FILE, find_summary, whereabouts
from align.stored.load_errors import loading
from align.stored.manifest import CARD
from align.stored.pretrained import Pretrained
from align.system.hardware import Hardware

MARK = "align_needs_fp32"  # in the config of a model that has an adapter merged in

# What saving a model changes in its config.
_REWRITTEN = re.compile(
    r"align_\w+|architectures|dtype|vocab_size|\w+_token_id"
    r"|id2label|label2id|problem_type|quantization_config|transformers_version|_\w+"
)


@dataclass(frozen=True)
class Lineage:
    """The weights to load, and the sources of the adapters to run on them, oldest first."""

    base: Pretrained
    adapters: tuple[str, ...]
    hardware: Hardware


def lineage(pretrained: Pretrained, hardware: Hardware, trained_whole: bool) -> Lineage:
    """Decide how to load a model. A merged one loads as its base and adapter if it can, and otherwise in fp32."""
    _refuse_changed_base(pretrained)
    if hardware.in_4bit or pretrained.is_in_4bit:
        return _on_4bit_weights(pretrained, replace(hardware, in_4bit=True))
    if hardware.dtype == torch.float32 or not has_merged_adapter(pretrained):
        return _merged(pretrained, hardware)
    if pretrained.adapter is None:
        base, adapter = (None if trained_whole else _find_base(pretrained)), str(adapter_folder(pretrained))
    else:
        base, adapter = (pretrained.base if pretrained.adapter.is_plain_lora else None), pretrained.source
    if not trained_whole and base is not None:
        earlier = lineage(base, hardware, trained_whole)
        if earlier.hardware == hardware:
            return replace(earlier, adapters=(*earlier.adapters, adapter))
    return _merged(pretrained, replace(hardware, dtype=torch.float32))


def _on_4bit_weights(pretrained: Pretrained, hardware: Hardware) -> Lineage:
    """Adapters run beside the quantised weights, in any precision. A merged model without its base is quantised."""
    if pretrained.adapter is not None and not pretrained.adapter.is_plain_lora:
        raise UserError(f"{pretrained.name} is an adapter of a kind that cannot run beside 4-bit weights. Merge it.")
    base = pretrained.base or _find_base(pretrained)
    if base is None:
        return Lineage(pretrained, (), hardware)
    earlier = lineage(base, hardware, trained_whole=False)
    return replace(earlier, adapters=(*earlier.adapters, str(adapter_folder(pretrained))))


def _refuse_changed_base(pretrained: Pretrained) -> None:
    """An adapter of ours says which weights it was trained on."""
    base = pretrained.base
    if base is not None and (trained_on := pretrained.json(SETTINGS_FILE).get("base")) and trained_on != base.identity:
        raise UserError(f"{pretrained.name} was trained on other weights than {base.name} has now.")


def _merged(pretrained: Pretrained, hardware: Hardware) -> Lineage:
    """In fp32, only what is stored as an adapter alone has to be put together."""
    if pretrained.base is None:
        return Lineage(pretrained, (), hardware)
    earlier = _merged(pretrained.base, hardware)
    return replace(earlier, adapters=(*earlier.adapters, pretrained.source))


def has_merged_adapter(pretrained: Pretrained) -> bool:
    """Whether an adapter is merged into it. Format 1 has no mark, so the adapter beside it or its card tells."""
    if pretrained.adapter is not None:
        return True
    if getattr(pretrained.config, MARK, False):
        return bool(pretrained.config.dtype == torch.float32)  # unless someone has rounded it since
    card = Path(pretrained.source, CARD)
    return bool(_record(pretrained)) or (card.is_file() and b"\n| lora_rank | `" in card.read_bytes())


def adapter_folder(pretrained: Pretrained) -> Path:
    if pretrained.adapter is not None:
        return Path(pretrained.source)
    return Path(pretrained.source).resolve().parent / "adapter"


def record_base(folder: Path, base: Pretrained, merged: Path | None) -> None:
    """Write down which weights the adapter in this folder was trained on, and which it makes of them.

    With no `merged` model, they were quantised. The model's settings, which have the same file name, stay.
    """
    known: dict[str, Any] = {"base": base.identity}
    known |= {IN_4BIT: True} if merged is None else {"merged": Pretrained.find(str(merged), base.trusted).identity}
    settings = json.loads((folder / SETTINGS_FILE).read_bytes()) if (folder / SETTINGS_FILE).is_file() else {}
    (folder / SETTINGS_FILE).write_text(json.dumps(known | settings, indent=2) + "\n", encoding="utf-8")


def is_adapter_on(pretrained: Pretrained, base: Pretrained, in_4bit: bool = False) -> bool:
    """Whether it is what a run made by training an adapter on those very weights, and may run on them `in_4bit`."""
    if pretrained.adapter is not None:
        record = pretrained.json(SETTINGS_FILE)
        return in_4bit and bool(record.get(IN_4BIT)) and record.get("base") == base.identity
    record = _record(pretrained)
    return bool(record) and (record.get("base"), record.get("merged")) == (base.identity, pretrained.identity)


def _record(pretrained: Pretrained) -> dict[str, str]:
    """What `record_base` wrote beside this model. It is empty if the model is not that of a LoRA run."""
    file = adapter_folder(pretrained) / SETTINGS_FILE
    if not (Path(pretrained.source).resolve().name == "model" and file.is_file()):
        return {}
    with loading(str(file)):
        return dict(json.loads(file.read_bytes()))


def _find_base(pretrained: Pretrained) -> Pretrained | None:
    """The model that its adapter was trained on, if that is still to be found, and unchanged."""
    run = adapter_folder(pretrained).parent
    summary = find_summary(run)
    if not _record(pretrained) or summary is None or not (run / "adapter" / "adapter_config.json").is_file():
        return None
    on_the_hub = bool(summary["inputs"].get("--model on the hub"))
    for name in whereabouts(summary["options"]["model"], summary, run):
        if on_the_hub or Path(name).exists():
            with suppress(UserError):
                base = Pretrained.find(name, pretrained.trusted)
                if is_adapter_on(pretrained, base) and _architecture(base) == _architecture(pretrained):
                    return base
    return None


def _architecture(pretrained: Pretrained) -> dict[str, Any]:
    settings = pretrained.config.get_text_config().to_dict()
    return {name: value for name, value in settings.items() if not _REWRITTEN.fullmatch(name)}
