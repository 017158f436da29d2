"""The settings with which a model was trained to read its input. They are saved beside it, in align.json."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from align.errors import refuse_newer_format
from align.options.stored import SETTINGS_FILE

if TYPE_CHECKING:
    from align.stored.pretrained import Pretrained

FORMAT = 1


def read_settings(pretrained: "Pretrained") -> dict[str, Any]:
    """Return a model's saved settings, which are empty for a model that align did not train."""
    settings = pretrained.json(SETTINGS_FILE)
    refuse_newer_format(pretrained.name, settings.get("format", FORMAT), FORMAT)
    return settings


def write_settings(folder: Path, settings: dict[str, Any]) -> None:
    text = json.dumps({"format": FORMAT, **settings}, indent=2)
    (folder / SETTINGS_FILE).write_text(text + "\n", encoding="utf-8")
