"""Rows from JSON: one a line, in an array, or indented objects one after another."""

import json
import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

from align.data.files.tables import Rows
from align.data.layouts.conversations import is_turn
from align.data.limits import MAX_CHARACTERS, TOO_DEEP, TOO_LARGE
from align.data.skipped import BadRow
from align.errors import UserError

_GAP = re.compile(r"[\s,\ufeff]*")


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    row = dict(pairs)
    if len(row) < len(pairs):
        counts = Counter(name for name, _ in pairs)
        repeated = next(name for name, count in counts.items() if count > 1)
        raise BadRow(f"it has two fields named {repeated}")
    return row


_decoder = json.JSONDecoder(strict=False, object_pairs_hook=_unique_keys)  # people type tabs inside strings


def looks_like_json(head: list[str]) -> bool:
    return bool(re.match(r'\s*(\[\s*)?\{\s*"', "".join(line[:100] for line in head)))


def json_rows(file: str, head: list[str], lines: Iterable[str]) -> Rows:
    """Return the rows, numbered by their lines in JSON Lines, and otherwise by their places among the objects."""
    filled = [line.strip() for line in head if line.strip()]
    is_array = bool(filled) and filled[0].startswith("[")
    is_indented = "{" in filled or any(line[0] in " \t" and line.lstrip().startswith('"') for line in head)
    is_one_object = len(filled) == 1 and filled[0].startswith("{") and filled[0].rstrip(",").endswith("}")
    if is_array or is_indented or is_one_object:
        return _document_rows(file, "".join(lines))
    return _line_rows(lines)


def _line_rows(lines: Iterable[str]) -> Rows:
    for number, line in enumerate(lines, 1):
        if line := line.strip().lstrip("\ufeff").removesuffix(","):
            try:
                if len(line) > 6 * MAX_CHARACTERS:  # an escape is six characters
                    raise BadRow(TOO_LARGE)
                yield number, _decoder.decode(line)
            except BadRow as problem:
                yield number, problem
            except RecursionError:
                yield number, BadRow(TOO_DEEP)
            except ValueError as error:
                yield number, BadRow(f"it is not valid JSON ({getattr(error, 'msg', str(error)).removesuffix(' at')})")


def _document_rows(file: str, text: str) -> Rows:
    """Yield the rows of a JSON document. An error stops the reading, since nothing says where the next row is."""
    values: list[Any] = []
    position = 0
    while (position := _GAP.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        try:
            value, position = _decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            raise UserError(
                f"{file}, line {error.lineno}: it is not valid JSON ({error.msg.removesuffix(' at')})."
            ) from error
        except (BadRow, RecursionError, ValueError) as error:
            line = text.count("\n", 0, position) + 1
            raise UserError(
                f"{file}, from line {line}: {TOO_DEEP if isinstance(error, RecursionError) else error}."
            ) from None
        if not isinstance(value, list):
            values.append(value)
        elif value and all(map(is_turn, value)):  # one conversation
            values.append({"messages": value})
        else:
            values += value
    if len(values) == 1 and isinstance(values[0], dict):  # an export that wraps its rows
        wrapped = [rows for name, rows in values[0].items() if name.lower() in ("data", "rows", "examples", "items")]
        values = wrapped[0] if len(wrapped) == 1 and isinstance(wrapped[0], list) else values
    yield from enumerate(values, 1)
