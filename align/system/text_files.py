"""From a user's file, as bytes, to text."""

import io
from collections.abc import Sequence

from align.errors import UserError
from align.system.terminal import say

_READ = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "windows-1252"]
# chardet cannot tell these surely from one another, so they are refused. Without them to choose from, it would call
# such files Windows-1252. A text as short as a recipe gives it too little to tell them from that.
OTHER_SCRIPTS = ["cp1251", "cp1253", "gb18030", "big5hkscs", "cp932", "cp949"]


def as_lines(data: bytes, file: object, refused: Sequence[str] = ()) -> io.TextIOWrapper:
    """Return the bytes as text, in the encoding that chardet finds. Every kind of line end becomes a line feed."""
    import chardet

    known = [*_READ, *refused]
    found = chardet.detect(data, max_bytes=len(data) or 1, include_encodings=known, no_match_encoding="utf-8")
    encoding = found["encoding"]
    if encoding is None:
        raise UserError(
            f"{file} does not look like text. If it is, take out its control characters and save it as UTF-8."
        )
    if encoding.lower() not in _READ:
        raise UserError(f"{file} is not UTF-8, UTF-16 or Windows-1252: it looks like {encoding}. Save it as UTF-8.")
    try:
        data.decode(encoding)  # now, so that an error can name its line
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(encoding, errors="replace").count("\n") + 1
        raise UserError(f"{file}, line {line}: it is not UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.") from None
    if encoding == "Windows-1252":
        say(f"{file} is not UTF-8, and is read as Windows-1252. If its letters come out wrong, save it as UTF-8.")
    return io.TextIOWrapper(io.BytesIO(data), encoding)
