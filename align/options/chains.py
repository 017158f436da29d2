"""A recipe of stages: from its text and the user's overrides to each stage's checked options.

Options beside `stages` go to every stage that takes them. `${NAME}` is an earlier stage's output, and `${here}` is the
recipe's folder.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

from align.errors import UserError, suggest
from align.options import COMMANDS
from align.options.commands import RunOptions
from align.options.recipes import ACTIONS, flag, is_true, keyword, resolve
from align.options.resuming import FUNCTIONS, left_out, stored_options, with_stored
from align.options.shared import LearnerOptions, Options, listed
from align.records import CONTENTS
from align.system import processes
from align.system.functions import names_a_function

FILES = {"pairs": ".jsonl", "sample": ".jsonl", "score": ".jsonl", "eval": ".json"}  # what the other stages write
STAGES = [name for name, kind in COMMANDS.items() if name in FILES or "steps" in kind.model_fields or name == "agent"]
OWN_FILES = ("here", "summary", *(name.partition(".")[0] for name in CONTENTS))

_REFERENCE = re.compile(r"\$\{([\w-]+)\}")


@dataclass(frozen=True)
class Stage:
    name: str
    output: Path
    written: dict[str, Any]  # its options, with references to other stages left as they are
    given: dict[str, Any]  # the same with paths in their place, and with its output
    options: Options

    def kept(self) -> dict[str, Any]:
        """For the run's own recipe: the values as they were read, and the references."""
        return {
            option: value if option == "command" or self.refers(option) else getattr(self.options, option)
            for option, value in self.written.items()
            if option not in ACTIONS
        }

    def refers(self, option: str) -> bool:
        return bool(_REFERENCE.search(str(self.written.get(option))))

    def sources(self, option: str) -> list[str]:
        """The stages whose whole output this option names."""
        matches = (_REFERENCE.fullmatch(each) for each in listed(self.written.get(option)) if isinstance(each, str))
        return [keyword(match[1]) for match in matches if match]


def _shipped() -> dict[str, Path]:
    folder = Path(str(files("align.recipes")))
    return {file.relative_to(folder).with_suffix("").as_posix(): file for file in sorted(folder.rglob("*.yaml"))}


def shipped_chains() -> list[str]:
    """Leaving out the agents' and the benchmark's."""
    return [name for name in _shipped() if "/" not in name]


def find_recipe(name: str | Path) -> Path:
    """A file, a run folder or the name of a shipped recipe."""
    path, shipped = Path(name).expanduser(), _shipped()
    for found in (path, shipped.get(str(name).removesuffix(".yaml")), path / "recipe.yaml"):
        if found is not None and found.is_file():
            return found
    ours = ", ".join(shipped_chains())
    raise UserError(f"{name} is neither a file nor a shipped recipe.{suggest(str(name), shipped)} Shipped: {ours}.")


def command_of(path: Path, recipe: Mapping[str, Any]) -> str:
    """Of a recipe that has no stages."""
    known = [name for name in COMMANDS if name != "run"]
    if (command := str(recipe.get("command", "")).lower()) not in known:
        hint = suggest(command, known) or "".join(suggest(name, ["stages", "command"]) for name in recipe)
        raise UserError(f"{path} needs `stages`, or a `command` that is one of {', '.join(known)}.{hint}")
    return command


def chain(path: Path, recipe: Mapping[str, Any], given: Mapping[str, Any]) -> tuple[RunOptions, list[Stage]]:
    """What is `given` replaces the recipe's values, but a reference only where it names the stage, as `ppo.model`."""
    shared = {name: value for name, value in recipe.items() if name not in ("command", "stages", "out")}
    written, given = _stages(path, recipe["stages"]), dict(given)
    out, restart = given.pop("out", recipe.get("out", Path("runs", path.stem))), given.pop("restart", False)
    fields = {name: _fields(options) for name, options in written.items()}
    known = {each for name in fields for field in fields[name] for each in (field, f"{name}.{field}")}
    for place, names in ((f"{path}: ", shared), ("", given)):
        for name in names:
            if name not in known:
                raise UserError(f"{place}no stage takes {flag(name)}.{suggest(flag(name), map(flag, known))}")
    whole = resolve(RunOptions, {"out": out, "restart": restart, "stages": {}})
    stored = {} if whole.restart else processes.on_main(stored_options)(whole.out, whole.command).get("stages", {})

    stages: dict[str, Stage] = {}
    for name, own in written.items():
        options = {option: value for option, value in shared.items() if option in fields[name]} | own
        for option, value in given.items():
            if option in fields[name] and not set(_REFERENCE.findall(str(options.get(option)))) - {"here"}:
                options[option] = value
        named = [each for option in FUNCTIONS for each in listed(options.get(option))]
        if "settings" not in own and not any(map(names_a_function, named)):
            options.pop("settings", None)  # they are for another stage's functions
        options |= {option.partition(".")[2]: value for option, value in given.items() if option.startswith(f"{name}.")}
        try:
            if stored.get(name, {}).get("command") == own["command"] and not is_true(options.get("restart")):
                options |= left_out(stored[name], options, whole.out)
            stages[name] = _stage(name, options, whole, path.resolve().parent, stages)
        except UserError as error:
            raise UserError(f"{path}, stage {name}: {error}") from None
    kept = {name: stage.kept() for name, stage in stages.items()}
    return whole.model_copy(update={"stages": kept}), list(stages.values())


def _stages(path: Path, stages: Any) -> dict[str, dict[str, Any]]:
    if not isinstance(stages, dict) or not stages or not all(isinstance(each, dict | None) for each in stages.values()):
        raise UserError(f"{path}: under stages, each stage is a line `name:` with its options indented below it.")
    found = {}
    for title, options in stages.items():
        name, options = keyword(title), {keyword(option): value for option, value in (options or {}).items()}
        command = str(options.get("command", name)).lower()
        if command not in STAGES:
            raise UserError(
                f"{path}, stage {name}: its name, or its `command`, must be one of {', '.join(STAGES)}."
                + suggest(command, STAGES)
            )
        if name in OWN_FILES or not re.fullmatch(r"\w+", name):
            raise UserError(
                f"{path}: a stage cannot be named {title}. Its name becomes a folder beside the run's files."
            )
        found[name] = {"command": command} | options | {"command": command}
    return found


def _fields(options: Mapping[str, Any]) -> set[str]:
    return set(COMMANDS[options["command"]].model_fields) - {"out", "to", "overwrite"}


def _stage(name: str, written: dict[str, Any], whole: RunOptions, here: Path, earlier: Mapping[str, Stage]) -> Stage:
    def place(match: re.Match[str]) -> str:
        if (wanted := keyword(match[1])) not in earlier:
            raise UserError(f"{match[0]} is not an earlier stage.{suggest(wanted, earlier)}")
        return str(earlier[wanted].output)

    def filled(value: Any, final: bool) -> Any:
        if isinstance(value, list) and all(isinstance(each, str) for each in value):
            return [filled(each, final) for each in value]
        if not isinstance(value, str):
            return value
        return _REFERENCE.sub(place, value) if final else value.replace("${here}", str(here))

    if own := {"out", "to"} & set(written):
        raise UserError(f"it cannot have its own {own.pop()}: it writes to its name, under the recipe's out.")
    kind = COMMANDS[written["command"]]
    written = {option: filled(value, False) for option, value in written.items()}
    output = whole.out / (name + FILES.get(kind.command, ""))
    given = {option: filled(value, option != "system") for option, value in written.items() if option != "command"}
    if not issubclass(kind, LearnerOptions):
        given["to"] = output
    elif whole.restart:
        given["out"] = output
    else:
        given = with_stored(kind, given | {"out": output})
    return Stage(name, output, written, given, resolve(kind, given))
