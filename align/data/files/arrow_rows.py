"""Rows from Arrow's tables, which Parquet files and `datasets` hold, as they were before they were stored."""

import json
from collections.abc import Iterator
from typing import Any

import pyarrow

from align.data.layouts.tools import TOOL_KEYS, without_padding
from align.data.skipped import BadRow

BATCH_ROWS = 1024


def arrow_rows(batch: Any) -> Iterator[dict[str, Any] | BadRow]:
    """Yield the rows of a record batch or a table. What is stored as JSON is decoded last, as its nulls are real."""
    row_type = pyarrow.struct(list(batch.schema))
    described = str(row_type).lower()
    has_tools = any(key in described for key in TOOL_KEYS)
    maps = "lossy" if "map<" in described else None  # asking for maps as dictionaries slows every row
    for stored in batch.to_pylist(maps_as_pydicts=maps):
        row = without_padding(stored) if has_tools else stored
        try:
            yield _with_json_decoded(row, row_type) if "arrow.json" in described else row
        except (ValueError, RecursionError):
            yield BadRow("a field that is stored as JSON is not valid JSON")


def _with_json_decoded(value: Any, kind: Any) -> Any:
    if isinstance(value, str) and isinstance(kind, pyarrow.JsonType):
        return json.loads(value)
    if isinstance(value, dict) and pyarrow.types.is_struct(kind):
        return {name: _with_json_decoded(item, kind.field(name).type) for name, item in value.items()}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_with_json_decoded(item, kind.value_type) for item in value]
    return value
