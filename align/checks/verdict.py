"""How a property passes or fails."""


def require(holds: object, failure: str) -> None:
    """Raise `AssertionError` unless the property holds. Unlike `assert`, this also runs under `python -O`."""
    if not holds:
        raise AssertionError(failure)
