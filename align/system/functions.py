"""Users' own functions: finding `file.py:function`, and passing it the arguments that it asks for by name."""

import copy
import inspect
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from align.errors import UserError, suggest
from align.system.terminal import printing_to_stderr

BUILT_IN = "builtin:"


def function_file(name: str) -> Path | None:
    """The file in `file.py:function`, or None for any other name. The last colon counts: a drive letter has one too."""
    file = name.rpartition(":")[0]
    return Path(file).expanduser() if file.lower().endswith(".py") else None


def names_a_function(name: Any) -> bool:
    """Or is one, or is meant to: a bare file gets a better message as a function than as a model."""
    lowered = str(name).lower()
    return callable(name) or bool(function_file(lowered)) or lowered.endswith(".py") or lowered.startswith(BUILT_IN)


def is_own_code(reward: Any) -> bool:
    """A user's function, or what stands for one in a run's summary."""
    name = str(reward)
    return name.endswith("in Python>") or (names_a_function(reward) and not name.lower().startswith(BUILT_IN))


@contextmanager
def exit_as_error() -> Iterator[None]:
    """A `sys.exit` in a user's code is a failure like any other, and must not end align as if all were well."""
    try:
        yield
    except SystemExit as error:
        raise RuntimeError(f"it called sys.exit({error.code!r})") from error


def load_function(name: str) -> Callable[..., Any]:
    file, wanted = function_file(name), name.rpartition(":")[2]
    if file is None:
        raise UserError(f"{name}: name a function as file.py:function.")
    if not file.is_file():
        raise UserError(f"{file}: no such file.")
    sys.path.append(str(file.resolve().parent))  # so that it can import its neighbours, as a script can
    module = ModuleType(f"align_user_{file.stem}")
    module.__file__, namespace = str(file), vars(module)
    # Python's exit closes the files of a module that is still alive. Of one that is garbage, it drops what they buffer.
    sys.modules[module.__name__] = namespace["__self__"] = module
    try:
        with printing_to_stderr, exit_as_error():
            exec(compile(file.read_bytes(), str(file), "exec"), namespace)
    except Exception as error:
        raise UserError(f"{file} failed to load: {type(error).__name__}: {error}") from error
    if not callable(namespace.get(wanted)):
        raise UserError(f"{file} has no function {wanted}.{suggest(wanted, namespace)}")
    return namespace[wanted]


class UserFunction:
    """Calls a function with those of the offered arguments that it names; `**row` takes them all.

    It gets copies, which it is free to change, and what it prints goes to standard error.
    """

    def __init__(self, function: str | Callable[..., Any], settings: Mapping[str, Any]) -> None:
        function = load_function(function) if isinstance(function, str) else function
        parameters = inspect.signature(function).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        self.function, self.name = function, getattr(function, "__name__", type(function).__name__)
        self.has_parameters = bool(parameters)
        self.takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self.names = {p.name for p in named}
        self._required = [p.name for p in named if p.default is p.empty and p.name not in settings]
        self._settings = settings

    def needs(self, name: str) -> bool:
        return name in self._required

    def takes(self, name: str) -> bool:
        return self.takes_all or name in self.names

    def check(self, offered: Collection[str], where: str) -> None:
        for name in self._required:
            if name not in offered:
                raise UserError(
                    f"{where}: {self.name} asks for {name}, but can have only {', '.join(offered)}, and --settings."
                    + suggest(name, offered)
                )

    def __call__(self, offered: Mapping[str, Any]) -> Any:
        available = {**offered, **self._settings}
        arguments = {name: _copied(value) for name, value in available.items() if self.takes(name)}
        with printing_to_stderr, exit_as_error():
            return self.function(**arguments)


def _copied(value: Any) -> Any:
    """Data is copied at every depth. Any other object, such as a client or a model in the settings, is shared."""
    if isinstance(value, dict):
        copied = copy.copy(value)
        for key, item in value.items():
            copied[key] = _copied(item)
        return copied
    if isinstance(value, list):
        return [_copied(item) for item in value]
    if type(value) is tuple:
        return tuple(_copied(item) for item in value)
    if hasattr(value, "__array__"):
        return value.clone() if hasattr(value, "clone") else copy.copy(value)  # a tensor's clone keeps its gradient
    return copy.copy(value) if isinstance(value, set | bytearray) else value


def refuse_unused(settings: Mapping[str, Any], functions: Collection[UserFunction]) -> None:
    """A mistyped setting would otherwise leave a function at its default."""
    for name in settings:
        if not any(function.takes(name) for function in functions):
            asked = (each for function in functions for each in function.names)
            raise UserError(f"--settings: none of your functions asks for {name}.{suggest(name, asked)}")
