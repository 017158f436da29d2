"""From a recipe and keywords to checked options, and back to a recipe."""

import os
import re
from collections.abc import Mapping
from importlib.resources import as_file, files
from pathlib import Path
from typing import Any, TypeVar, get_args

import yaml
from pydantic import ValidationError

from align.errors import UserError, suggest
from align.options.agents import AgentOptions, agent_kind, environment_id
from align.options.migration import migrate_recipe
from align.options.shared import Options, is_none
from align.options.stored import find_summary, relocated, stage_of_chain
from align.options.training import overridden
from align.system.text_files import as_lines

MAX_RECIPE_BYTES = 2**20
ACTIONS = ("restart", "dry_run")  # options that say what to do now, and are no part of a run
TAKE_SEVERAL_VALUES = ("data", "eval_data", "runs", "reward", "stop")  # on the command line
MODEL_OPTIONS = ("model", "reward", "judge", "reference")  # those that may name a model
PYTHON_ROWS = "<rows in Python>"  # what a stored recipe has in place of data that was passed as objects

_SECRET_NAME = re.compile(
    r"(access|auth|api|hf|hub|private)_?(token|key)|secret|password|^(?!(eos|bos|pad|unk|stop|end|start)_)\w+_token$",
    re.IGNORECASE,
)
_SECRET_TEXT = re.compile(r"\b(hf_[A-Za-z0-9]{20,}|sk-[\w-]{20,})|(?<=://)[^/@\s]+(?=@)")

Kind = TypeVar("Kind", bound=Options)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def keyword(name: object) -> str:
    return str(name).strip().lstrip("-").lower().replace("-", "_")


class _RecipeLoader(yaml.SafeLoader):
    """Safe YAML in which a key given twice is an error, and values stay text until an option's type reads them.

    YAML's own guesses would turn the label `no` into False and the sheet `010` into 8.
    """

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            name = keyword(key.value)
            if name in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            seen.add(name)
        return super().construct_mapping(node, deep)

    def construct_document(self, node: yaml.Node) -> Any:
        for _, value in _entries(node):
            _keep_as_text(value)
        for stages in (value for key, value in _entries(node) if keyword(key.value) == "stages"):
            for _, stage in _entries(stages):
                for _, value in _entries(stage):
                    _keep_as_text(value)
        return super().construct_document(node)


def _entries(node: yaml.Node) -> list[tuple[yaml.Node, yaml.Node]]:
    return node.value if isinstance(node, yaml.MappingNode) else []


def _keep_as_text(node: yaml.Node) -> None:
    if isinstance(node, yaml.ScalarNode) and node.tag.endswith((":bool", ":int", ":float", ":timestamp")):
        node.tag = "tag:yaml.org,2002:str"


def read_recipe(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        with Path(path).expanduser().open("rb") as file:
            if os.fstat(file.fileno()).st_size > MAX_RECIPE_BYTES:
                raise UserError(f"{path}: a recipe may be at most 1 MiB.")
            recipe = yaml.load(as_lines(file.read(), path), _RecipeLoader)
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}.") from error
    except yaml.YAMLError as error:
        cause = " ".join(str(error).split()).replace('in "<file>",', "at")
        raise UserError(f"{path} is not valid YAML: {cause}") from error
    except RecursionError as error:
        raise UserError(f"{path} is nested too deeply to be a recipe.") from error
    if not isinstance(recipe, dict):
        raise UserError(f"{path}: a recipe is lines of `option: value`.")
    return _updated_for_its_run(Path(path).expanduser(), {keyword(name): value for name, value in recipe.items()})


def _updated_for_its_run(path: Path, recipe: dict[str, Any]) -> dict[str, Any]:
    """The recipe in a run folder follows that folder, wherever it has gone and whichever release wrote it."""
    summary = find_summary(path.parent) if path.name == "recipe.yaml" else None
    if summary is None:
        return recipe
    if "migrated_from" in summary:
        recipe = migrate_recipe(recipe)
    if recipe.get("out") == summary["options"]["out"]:
        recipe["out"] = str(path.parent)
    return relocated(recipe, summary, path.parent)


def resolve(kind: type[Kind], given: Mapping[str, Any]) -> Kind:
    """Return checked options: what is given, over what the `recipe` among them says, over the defaults."""
    given = dict(given)
    path = given.pop("recipe", None)
    recipe = read_recipe(path) if path is not None else {}
    if "stages" in recipe:
        raise UserError(f"{path} is a recipe of several stages. Run it with align run.")
    command = str(recipe.pop("command", kind.command)).lower()
    if command != kind.command:
        raise UserError(f"{path} is a recipe for align {command}, not for align {kind.command}.")
    values = {name: _chains_as_stages(name, value) for name, value in overridden(kind, recipe, given).items()}
    exact: Any = kind
    if kind is AgentOptions:
        exact = agent_kind(values.get("algorithm"))
        values = _with_tuned(values | {"algorithm": str(values["algorithm"]).lower()})
    try:
        return exact(**{name: _read_none(exact, name, value) for name, value in values.items()})
    except ValidationError as error:
        problems = {}
        for problem in error.errors():
            name = str(problem["loc"][0]) if problem["loc"] else ""
            problems[name] = _explain(exact, name, problem)
            if name in recipe and name not in given:
                problems[name] = f"{path}: {problems[name]}"
        raise UserError("\n".join(problems.values())) from None


def _chains_as_stages(option: str, value: Any) -> Any:
    """Where a model is wanted, a finished chain's folder stands for one of its stages."""
    if option not in MODEL_OPTIONS:
        return value
    if isinstance(value, list | tuple):
        return [_chains_as_stages(option, each) for each in value]
    if not isinstance(value, str | os.PathLike):
        return value
    return stage_of_chain(os.path.expanduser(value), option)  # noqa: PTH111


def is_true(value: Any) -> bool:
    """Return whether a switch is on, before its option has read it."""
    return str(value).lower() in ("true", "yes", "on", "1", "t", "y")


def _with_tuned(values: dict[str, Any]) -> dict[str, Any]:
    """Return an agent's options over the recipe that we ship for its algorithm and environment, if there is one."""
    wanted = f"{values['algorithm']}-{environment_id(str(values.get('env'))).rpartition('/')[2]}.yaml"
    if not values.get("env_options") and is_true(values.get("tuned", True)):
        for file in (files("align.recipes") / "agents").iterdir():
            if file.name == wanted:
                with as_file(file) as path:
                    return {name: value for name, value in read_recipe(path).items() if name != "command"} | values
    return values


def _read_none(kind: type[Options], name: str, value: Any) -> Any:
    """The word none turns off a number that may be absent, and the trackers."""
    if name == "track" and is_none(value):
        return []
    field = kind.model_fields.get(name)
    optional_number = field is not None and set(get_args(field.annotation)) in ({int, type(None)}, {float, type(None)})
    return None if optional_number and str(value).lower() == "none" else value


def _explain(kind: type[Options], name: str, problem: Mapping[str, Any]) -> str:
    if problem["type"] == "missing":
        return f"{flag(name)} is required: {kind.model_fields[name].description}"
    if problem["type"] == "extra_forbidden":
        return f"align {kind.title()} has no option {name}.{suggest(name, kind.model_fields)}"
    cause = problem["msg"].removeprefix("Value error, ")
    value = problem["input"]
    shown = f" {value!r:.60}" if isinstance(value, str | int | float) else ""
    return f"{flag(name)}{shown}: {cause}." if name else f"{cause}."


def holds_placeholder(value: Any) -> bool:
    """Return whether `as_recipe` left some of this value out."""
    return bool(re.search(r"<secret>|<\S+ in Python>", str(value)))


def without_secrets(text: str, settings: Mapping[str, Any]) -> str:
    """Return a message without what looks like a secret, or the value of any setting that is named like one."""
    for name, value in settings.items():
        if value and _SECRET_NAME.search(str(name)):
            text = text.replace(str(value), "<secret>")
    return _SECRET_TEXT.sub("<secret>", text)


def as_recipe(options: Options) -> dict[str, Any]:
    """Return every option as plain data.

    What exists only in the caller's Python is named in angle brackets. So are secrets: run folders get shared.
    """
    values = {name: _plain_option(name, value) for name, value in options if name not in ACTIONS}
    return {"command": options.command} | values


def _plain_option(name: str, value: Any) -> Any:
    if name == "stages":
        return {
            title: {option: _plain_option(option, item) for option, item in stage.items()}
            for title, stage in value.items()
        }
    if name in ("data", "eval_data") and value is not None:
        sources = value if isinstance(value, list) else [value]
        if not all(isinstance(source, str | Path) for source in sources):
            return PYTHON_ROWS
    return _plain(value)


def _plain(value: Any) -> Any:
    if isinstance(value, Path):
        return str(value)
    if isinstance(value, dict):
        return {name: "<secret>" if _SECRET_NAME.search(str(name)) else _plain(item) for name, item in value.items()}
    if isinstance(value, str):
        return _SECRET_TEXT.sub("<secret>", value)
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if value is None or isinstance(value, int | float):
        return value
    return f"<{getattr(value, '__name__', type(value).__name__)} in Python>"
