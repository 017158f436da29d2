"""From a file to its rows. A text file's content decides how it is read, because names often mislead."""

import gzip
import io
import zlib
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from align.data.files.delimited import delimited_rows, has_header
from align.data.files.json_rows import json_rows, looks_like_json
from align.data.files.tables import Rows
from align.data.files.workbooks import workbook_rows
from align.errors import UserError, first_line
from align.options.shared import DatasetOptions
from align.system.text_files import OTHER_SCRIPTS, as_lines

JSON = {".json", ".jsonl", ".ndjson"}
DELIMITED = {".csv", ".tsv", ".tab"}
WORKBOOKS = {".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"}
SUFFIXES = JSON | DELIMITED | WORKBOOKS | {".parquet", ".txt"}

MAX_UNPACKED_BYTES = 4 * 2**30
HEAD_LINES = 200


def suffix(path: Path) -> str:
    """Return a file's extension in lower case, looking past any .gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_file(path: Path, options: DatasetOptions) -> Rows:
    try:
        if suffix(path) in WORKBOOKS:
            yield from workbook_rows(path, options)
        elif suffix(path) == ".parquet":
            yield from enumerate(_parquet_rows(path), 1)
        else:
            yield from _text_rows(path, options)
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise UserError(f"{path} cannot be read: {getattr(error, 'strerror', None) or first_line(error)}.") from error


def _parquet_rows(path: Path) -> Iterator[Any]:
    import pyarrow
    import pyarrow.parquet

    from align.data.files.arrow_rows import BATCH_ROWS, arrow_rows

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            for batch in file.iter_batches(BATCH_ROWS):
                yield from arrow_rows(batch)
    except pyarrow.ArrowException as error:
        raise UserError(f"{path} is not a Parquet file that can be read: {first_line(error)}") from error


def _text_rows(path: Path, options: DatasetOptions) -> Rows:
    text = _open_text(path)
    head = list(islice(text, HEAD_LINES))
    lines = chain(head, text)
    for number, line in enumerate(head, 1):
        if "\0" in line:
            raise UserError(f"{path}, line {number}: it holds a NUL byte, so this is not a text file.")
    if suffix(path) in JSON or looks_like_json(head):
        yield from json_rows(str(path), head, lines)
    elif suffix(path) in DELIMITED or options.columns or has_header(head, options):
        yield from delimited_rows(str(path), head, lines, options)
    else:
        yield from ((number, {"prompt": line.strip()}) for number, line in enumerate(lines, 1) if line.strip())


def _open_text(path: Path) -> io.TextIOWrapper:
    data = path.read_bytes()
    if data.startswith(b"\x1f\x8b"):
        data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(MAX_UNPACKED_BYTES + 1)
        if len(data) > MAX_UNPACKED_BYTES:
            raise UserError(f"{path} unpacks to over the limit of 4 GiB. Split it into several files.")
    return as_lines(data, path, refused=OTHER_SCRIPTS)
