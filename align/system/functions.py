"""Users' own functions: finding `file.py:function`, and passing it the arguments that it asks for by name."""

import copy
import inspect
import sys
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from types import ModuleType
from typing import Any

from align.errors import UserError, suggest
from align.system.terminal import printing_to_stderr

BUILT_IN = "builtin:"

# The modules that users' files have given within `executing_files_once`, by each file's path and contents.
_executed: ContextVar[dict[tuple[Path, bytes], ModuleType] | None] = ContextVar("executed", default=None)


def function_file(name: str) -> Path | None:
    """Return the file in `file.py:function`, or None for any other name."""
    file = name.rpartition(":")[0]  # the last colon, because a drive letter has one too
    return Path(file).expanduser() if file.lower().endswith(".py") else None


def names_a_function(name: Any) -> bool:
    """Return whether this is a function or the name of one. A bare `file.py` counts, so as to get the right error."""
    lowered = str(name).lower()
    return callable(name) or bool(function_file(lowered)) or lowered.endswith(".py") or lowered.startswith(BUILT_IN)


def is_own_code(reward: Any) -> bool:
    """Return whether this is a user's function, or what stands for one in a run's summary."""
    name = str(reward)
    return name.endswith("in Python>") or (names_a_function(reward) and not name.lower().startswith(BUILT_IN))


@contextmanager
def exit_as_error() -> Iterator[None]:
    """A `sys.exit` in a user's code is a failure like any other, and must not end align as if all were well."""
    try:
        yield
    except SystemExit as error:
        raise RuntimeError(f"it called sys.exit({error.code!r})") from error


@contextmanager
def executing_files_once() -> Iterator[None]:
    """Within this block each user's file is executed once, unless it changes, so that its functions share state.

    A block inside another joins the outer one. The next block starts afresh, so no run inherits an earlier one's state.
    """
    if _executed.get() is not None:
        yield
        return
    token = _executed.set({})
    try:
        yield
    finally:
        _executed.reset(token)


def load_function(name: str) -> Callable[..., Any]:
    """Return the function that `file.py:function` names."""
    file = function_file(name)
    if file is None:
        raise UserError(f"{name}: name a function as file.py:function.")
    namespace = vars(_load_module(file))
    function_name = name.rpartition(":")[2]
    if not callable(namespace.get(function_name)):
        raise UserError(f"{file} has no function {function_name}.{suggest(function_name, namespace)}")
    return namespace[function_name]


def _load_module(file: Path) -> ModuleType:
    if not file.is_file():
        raise UserError(f"{file}: no such file.")
    try:
        source = file.read_bytes()
    except OSError as error:
        raise UserError(f"{file} cannot be read: {error.strerror}.") from error
    executed = _executed.get()
    if executed is None:
        return _execute(file, source)
    key = (file.resolve(), source)
    if key not in executed:
        executed[key] = _execute(file, source)
    return executed[key]


def _execute(file: Path, source: bytes) -> ModuleType:
    path = file.resolve()
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # so that it can import its neighbours, as a script can
    # pickle and dataclasses look a module up by its name, so two files called rewards.py need different ones.
    module = ModuleType(f"align_user_{file.stem}_{zlib.crc32(bytes(path)):08x}")
    module.__file__ = str(file)
    sys.modules[module.__name__] = module
    # Python's exit closes the files of a module that is still alive. Of one that is garbage, it drops what they buffer.
    vars(module)["__self__"] = module
    try:
        with printing_to_stderr, exit_as_error():
            exec(compile(source, str(file), "exec"), vars(module))
    except Exception as error:
        raise UserError(f"{file} failed to load: {type(error).__name__}: {error}") from error
    return module


class UserFunction:
    """Calls a function with those of the offered arguments that it names; `**row` takes them all.

    It gets copies, which it is free to change, and what it prints goes to standard error.
    """

    def __init__(self, function: str | Callable[..., Any], settings: Mapping[str, Any]) -> None:
        function = load_function(function) if isinstance(function, str) else function
        parameters = inspect.signature(function).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        self.function = function
        self.name = getattr(function, "__name__", type(function).__name__)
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
        """Refuse the function if it requires an argument that is not offered."""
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
    """Copy data at every depth. Any other object, such as a client or a model in the settings, is shared."""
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
    """Refuse a setting that no function takes, since a mistyped one would leave a function at its default."""
    for name in settings:
        if not any(function.takes(name) for function in functions):
            asked = (each for function in functions for each in function.names)
            raise UserError(f"--settings: none of your functions asks for {name}.{suggest(name, asked)}")
