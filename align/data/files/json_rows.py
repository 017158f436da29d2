"""Rows from JSON: one a line, in an array, or indented objects one after another."""

import json
import re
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
        names = [name for name, _ in pairs]
        raise BadRow(f"it has two fields named {next(a for a, b in zip(names, [*row, None], strict=False) if a != b)}")
    return row


_decoder = json.JSONDecoder(strict=False, object_pairs_hook=_unique_keys)  # people type tabs inside strings


def looks_like_json(head: list[str]) -> bool:
    return bool(re.match(r'\s*(\[\s*)?\{\s*"', "".join(line[:100] for line in head)))


def json_rows(file: str, head: list[str], lines: Iterable[str]) -> Rows:
    """A row's number is its line in JSON Lines, and otherwise its place among the objects."""
    filled = [line.strip() for line in head if line.strip()]
    if filled and filled[0].startswith("["):
        return _document_rows(file, "".join(lines))
    whole = sum(line.startswith("{") and line.rstrip(",").endswith("}") for line in filled)
    indented = any(line[0] in " \t" and line.lstrip().startswith('"') for line in head) or "{" in filled
    if indented or (whole == 1 == len(filled)):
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
    """After an error in a document there is no telling where the next row starts, so it stops the reading."""
    values, position = list[Any](), 0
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
        is_talk = isinstance(value, list) and value and all(map(is_turn, value))
        values += [{"messages": value}] if is_talk else value if isinstance(value, list) else [value]
    if len(values) == 1 and isinstance(values[0], dict):  # an export that wraps its rows
        wrapped = [rows for name, rows in values[0].items() if name.lower() in ("data", "rows", "examples", "items")]
        values = wrapped[0] if len(wrapped) == 1 and isinstance(wrapped[0], list) else values
    yield from enumerate(values, 1)
