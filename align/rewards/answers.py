"""Finding the final answer in a text, and telling whether two answers are the same."""

import re
from decimal import Decimal
from itertools import groupby

from align.rewards.symbolic import equivalent

_DECIMAL = r"(?:\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|(?<![\w.])\.\d+)(?:[eE][-+]?\d{1,3}\b)?"
_SIGN = r"(?:(?<![\w)])-)?"  # a minus sign that follows a number or a word is a dash
_TIME_OR_DATE = r"\d+(?::\d+)+|\d{4}-\d\d-\d\d"
_FRACTION = rf"{_DECIMAL}(?: ?/ ?-?{_DECIMAL})+"
_NUMBER = re.compile(rf"{_TIME_OR_DATE}|{_SIGN}(?:{_FRACTION}|{_DECIMAL})%?")
_UNIT = r"\s*\\text\{[^{}]*\}(?:\^\d)?|\s*[ap]\.?m\.?| [mgshL](?:\^\d)?"
_PLAIN_NUMBER = re.compile(rf"(?P<number>{_TIME_OR_DATE}|-?{_DECIMAL})\s*%?(?:{_UNIT})?")

_MARK = re.compile(r"####|\\boxed\s*\{")
_PIECE = re.compile(r"(?:\\text\{[^{}]*\}|\S)+|\n")
_WORD = re.compile(r"[(\"'“]*(?!pi\b)[^\W\d_](?:[-'’/.]?[^\W\d_])+(?:\^\d)?[)\"'”.,:;!?]*|\n")
_HAS_VALUE = re.compile(r"\d|\\pi|\\infty")
_IS_FORMULA = re.compile(r"\^|\\(?!text\b)[a-zA-Z]|sqrt|\d[a-z] ?[-+] ?\d")

# Each rewrites how an answer is typeset, and leaves its value alone.
_TIDYING = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"−", "-"),
        (r"π", r"\\pi "),
        (r"√(\d+)", r"\\sqrt{\1}"),
        (r"(?<![\w.,/])(\d+) (\d+)/(\d+)", r"\1\\frac{\2}{\3}"),
        (r"</?[a-zA-Z_]+>", "\n"),
        (r"\{,\}|,\\!\s*|(?<=\d)\\,(?=\d{3})", ","),
        (r"\\%", "%"),
        (r"(?<=[\d)])\*\*(?=[\d(])", "^"),
        (r"\\?[$€£]|(?<!\\)\\[][()!]|\*\*|\^\s*(?:\\circ|\{\\circ\})|°", ""),
        (r"(?<!\\)\\[,; ]|\\q?quad", " "),
        (r"\\(?:textbf|mathbf|text)\{([^{}\d]*\d[^{}]*)\}", r"\1"),
    )
]


def is_right(response: str, answer: str) -> bool:
    """Return whether the reply's final answer is that of `answer`, which may be a bare value or a worked solution."""
    expected = _expected(answer)
    if expected is None:
        raise ValueError("its answer has no number or formula in it")
    given = _given(response, wants_number=bool(_PLAIN_NUMBER.fullmatch(expected) or _NUMBER.fullmatch(expected)))
    return given is not None and _same(expected, given)


def _expected(answer: str) -> str | None:
    mark, text = _after_last_mark(answer)
    if _is_only_maths(text) and (mark == "box" or _HAS_VALUE.search(text) or "\\" in text):
        return _result(text)
    return _in_prose(text, first=mark is not None, wants_number=True)


def _given(response: str, wants_number: bool) -> str | None:
    mark, text = _after_last_mark(response)
    if mark == "box" and _is_only_maths(text):
        return _result(text)
    return _in_prose(text, first=mark is not None, wants_number=wants_number)


def _after_last_mark(text: str) -> tuple[str | None, str]:
    """Return the kind of the last mark and the text that it sets apart or, without a mark, the whole text."""
    for pattern, replacement in _TIDYING:
        text = pattern.sub(replacement, text)
    marks = list(_MARK.finditer(text))
    if not marks:
        return None, text.strip()
    rest = text[marks[-1].end() :]
    if marks[-1][0] == "####":
        return "hashes", rest.strip()
    depth = 1
    for brace in re.finditer(r"(?<!\\)[{}]", rest):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return "box", " ".join(rest[: brace.start()].split())
    return "box", rest.strip()


def _is_only_maths(text: str) -> bool:
    """Return whether it has no words. In a sum, two letters such as `ab` are a product."""
    has_words = any(_WORD.fullmatch(piece) for piece in _PIECE.findall(text))
    has_long_words = re.search(r"(?<!\S)[^\W\d_]{3}|\n", re.sub(r"\\text\{[^{}]*\}", "", text))
    return bool(text) and (not has_words or (not has_long_words and bool(re.search(r" [-+] ", text))))


def _in_prose(text: str, first: bool, wants_number: bool) -> str | None:
    """Return the first or last stretch of maths between words. Of mere arithmetic, `wants_number` keeps one number."""
    runs = groupby(_PIECE.findall(text), key=lambda piece: bool(_WORD.fullmatch(piece)))
    stretches = [" ".join(pieces) for are_words, pieces in runs if not are_words]
    sentences = [sentence for stretch in stretches for sentence in re.split(r"\. ", stretch)]
    candidates = [sentence for sentence in sentences if _HAS_VALUE.search(sentence)]
    if not candidates:
        return None
    maths = candidates[0 if first else -1].strip(" ,:;!?").rstrip(".")
    if not wants_number:
        return _result(maths)
    last_side = next(side for side in reversed(re.split(r"=|≈|\\approx", maths)) if _HAS_VALUE.search(side))
    if _IS_FORMULA.search(re.sub(r"(?<=[ }]m)\^\d|\\text\{[^{}]*\}\^\d", "", last_side)):
        return last_side.strip()
    numbers = _NUMBER.findall(maths if first else last_side)
    return numbers[0 if first else -1] if numbers else None


def _result(maths: str) -> str:
    """Return the 7 of `3 + 4 = 7` or `x = 7`. Any other equation is itself the answer."""
    working, _, result = maths.rstrip(".").rpartition("=")
    is_only_working = re.fullmatch(r"[a-zA-Z]\s*|(?:\\[a-z]+|[^a-zA-Z<>])*", working)
    return result.strip() if is_only_working and _NUMBER.fullmatch(result.strip()) else maths.rstrip(".")


def _same(expected: str, given: str) -> bool:
    """Plain numbers, which most answers are, are compared here at once. The rest takes algebra."""
    if expected == given:
        return True
    expected_value, given_value = _plain_value(expected), _plain_value(given)
    if expected_value is not None and expected_value == given_value:
        return True
    if isinstance(expected_value, tuple) or isinstance(given_value, tuple):
        return False  # algebra would read 3:30 as a ratio, and equal to 6:60
    if expected_value is not None and given_value is not None and ("%" in expected) == ("%" in given):
        return False
    return equivalent(_as_latex(expected), _as_latex(given))


def _as_latex(maths: str) -> str:
    """Return the formula as LaTeX, without the unit at its end."""
    return re.sub(rf"(?<=[\d}}])(?:{_UNIT}|\s*[ck][mg](?:\^\d)?)$", "", maths).replace("%", r"\%")


def _plain_value(maths: str) -> Decimal | tuple[Decimal, ...] | None:
    """Return a decimal number without its unit, or the fields of a time or a date."""
    plain = _PLAIN_NUMBER.fullmatch(maths)
    if plain is None:
        return None
    if re.fullmatch(_TIME_OR_DATE, plain["number"]):
        return tuple(Decimal(field) for field in re.split("[-:]", plain["number"]))
    return Decimal(plain["number"].replace(",", ""))
