"""From a file to its rows. A text file's content decides how it is read, because names often mislead."""

import gzip
import io
import re
import zlib
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import chardet

from align.data.json_rows import json_rows, looks_like_json
from align.data.tables import Rows, delimited_rows, has_header, workbook_rows
from align.errors import UserError, first_line
from align.options.shared import Reading

JSON = {".json", ".jsonl", ".ndjson"}
DELIMITED = {".csv", ".tsv", ".tab"}
WORKBOOKS = {".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"}
SUFFIXES = JSON | DELIMITED | WORKBOOKS | {".parquet", ".txt"}

MAX_UNPACKED_BYTES = 4 * 2**30
HEAD_LINES = 200

# Given every encoding to choose from, chardet takes short Western files for Central European ones.
_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
_NOT_WESTERN = re.compile(rb"\xe2\x80[\x80-\xbf]|\xc3[\xa0-\xbf]|[\xa1-\xff]{4}")  # UTF-8 in part, or another script


def suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_file(path: Path, options: Reading) -> Rows:
    try:
        if suffix(path) in WORKBOOKS:
            yield from workbook_rows(path, options)
        elif suffix(path) == ".parquet":
            yield from enumerate(_parquet_rows(path), 1)
        else:
            yield from _text_rows(path, options)
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"{path} cannot be read: {getattr(error, 'strerror', None) or first_line(error)}.") from error


def _parquet_rows(path: Path) -> Iterator[dict[str, Any]]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            for batch in file.iter_batches(1024):
                yield from batch.to_pylist()
    except pyarrow.ArrowException as error:
        raise UserError(f"{path} is not a Parquet file that can be read: {first_line(error)}") from error


def _text_rows(path: Path, options: Reading) -> Rows:
    text = _open_text(path)
    head = list(islice(text, HEAD_LINES))
    lines = chain(head, text)
    if any("\0" in line for line in head):
        raise UserError(f"{path} is not a text file, a workbook or a Parquet file.")
    if suffix(path) in JSON or looks_like_json(head):
        yield from json_rows(str(path), head, lines)
    elif suffix(path) in DELIMITED or options.columns or has_header(head):
        yield from delimited_rows(str(path), head, lines, options)
    else:
        yield from ((number, {"prompt": line.strip()}) for number, line in enumerate(lines, 1) if line.strip())


def _open_text(path: Path) -> io.TextIOWrapper:
    data = path.read_bytes()
    if data.startswith(b"\x1f\x8b"):
        data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(MAX_UNPACKED_BYTES + 1)
        if len(data) > MAX_UNPACKED_BYTES:
            raise UserError(f"{path} unpacks to over the limit of 4 GiB. Split it into several files.")
    encoding = chardet.detect(data, max_bytes=len(data) or 1, include_encodings=_ENCODINGS, no_match_encoding=None)[
        "encoding"
    ]
    # Nearly any bytes are valid Windows-1252, so it is also the verdict on files that it would garble.
    if encoding is None or (encoding == "Windows-1252" and _NOT_WESTERN.search(data)):
        raise UserError(
            f"{path}{_first_bad_line(data)}: it is not UTF-8, UTF-16 or Windows-1252 text. Save it as UTF-8."
        )
    return io.TextIOWrapper(io.BytesIO(data), encoding)


def _first_bad_line(data: bytes) -> str:
    before = data.decode(errors="replace").partition("\ufffd")[0]
    return f", line {before.count(chr(10)) + 1}"
