"""From a user's file, as bytes, to text."""

import io
import re

from align.errors import UserError
from align.system.terminal import say

# Given every encoding to choose from, chardet takes short Western files for Central European ones.
_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
_NOT_WESTERN = re.compile(
    rb"\xef\xbb\xbf|\xe2\x80[\x80-\xbf]|\xc3[\xa0-\xbf]|[\xa1-\xff]{4}"
)  # UTF-8 in part, or another script


def as_lines(data: bytes, file: object) -> io.TextIOWrapper:
    """Every kind of line end becomes a line feed."""
    import chardet

    found = chardet.detect(data, max_bytes=len(data) or 1, include_encodings=_ENCODINGS, no_match_encoding=None)
    encoding = found["encoding"]
    # Nearly any bytes are valid Windows-1252, so it is also the verdict on files that it would garble.
    if encoding is None or (encoding == "Windows-1252" and _NOT_WESTERN.search(data)):
        try:
            data.decode(encoding := "utf-8")
        except UnicodeDecodeError as error:
            line = data.count(b"\n", 0, error.start) + 1
            raise UserError(
                f"{file}, line {line}: it is not UTF-8, UTF-16 or Windows-1252. Save it as UTF-8."
            ) from None
    elif encoding == "Windows-1252":
        say(f"{file} is not UTF-8, and is read as Windows-1252. If its accents come out wrong, save it as UTF-8.")
    return io.TextIOWrapper(io.BytesIO(data), encoding)
