"""The command line, built from the options' declarations. Values stay text here: the options read and check them."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from pydantic.fields import FieldInfo

import align
from align.errors import UserError, suggest
from align.options import COMMANDS, RunOptions
from align.options.agents import AGENTS, AgentOptions, agent_kind
from align.options.chains import command_of, find_recipe, shipped_chains
from align.options.recipes import TAKE_SEVERAL_VALUES, flag, keyword, read_recipe
from align.options.resuming import stored_options, with_stored
from align.options.shared import LearnerOptions, Options

POSITIONAL = {"data": "data", "agent": "algorithm", "report": "runs"}  # by command, the option that needs no flag
RUN_HELP = (
    "Any option of its stages, such as --data, --steps or --dry-run, goes to every stage that takes it. --ppo.steps 20 "
    "sets it for the stage named ppo. --out is the run folder, and --restart discards what is in it."
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See {self.prog} --help.")


def parse(arguments: Sequence[str]) -> tuple[type[Options], dict[str, Any]]:
    """Return the command's options class, and the values that were typed or that a resumed run supplies."""
    command = arguments[0] if arguments else "--help"
    if command.startswith("-"):
        _top_parser().parse_args([command])
    if command not in COMMANDS:
        raise UserError(f"There is no command {command}.{suggest(command, COMMANDS)} See align --help.")
    kind = COMMANDS[command]
    if kind is RunOptions:
        return _parse_run(arguments[1:])
    exact = _agent_kind(arguments[1:]) if kind is AgentOptions else kind
    given, unknown = _command_parser(exact).parse_known_args(arguments[1:])
    if unknown:
        word = unknown[0].partition("=")[0]
        raise UserError(f"align {exact.title()} has no option {word}.{suggest(word, map(flag, exact.model_fields))}")
    typed = {name: value for name, value in vars(given).items() if value not in (None, [])}
    if issubclass(kind, LearnerOptions):
        typed = with_stored(kind, typed)
    return kind, typed


def _agent_kind(arguments: Sequence[str]) -> type[AgentOptions]:
    """An agent's options depend on its algorithm, which the command, a recipe or the run in --out names."""
    first = _Parser(prog="align agent", add_help=False, allow_abbrev=False)
    first.add_argument("--recipe")
    first.add_argument("--out", default=AgentOptions.model_fields["out"].default)
    known = first.parse_known_args(arguments)[0]
    if arguments and not arguments[0].startswith("-"):
        return agent_kind(arguments[0])
    algorithm = next((word for word in arguments if word in AGENTS), None)
    if algorithm is None and known.recipe:
        algorithm = read_recipe(known.recipe).get("algorithm")
    if algorithm is None and {"-h", "--help"} & set(arguments):
        return AgentOptions
    return agent_kind(algorithm or stored_options(Path(known.out).expanduser(), "agent").get("algorithm"))


def _parse_run(arguments: Sequence[str]) -> tuple[type[Options], dict[str, Any]]:
    """Its options are those of the recipe's stages, so they are taken as they come, and checked with the recipe."""
    parser = _Parser(
        prog="align run", usage="%(prog)s RECIPE [options]", description=RunOptions.__doc__, epilog=RUN_HELP
    )
    parser.add_argument("recipe", metavar="RECIPE", help=f"A file, a run folder, or {', '.join(shipped_chains())}.")
    if {"-h", "--help"} & set(arguments) or not arguments or arguments[0].startswith("-"):
        parser.parse_args([word for word in arguments if word in ("-h", "--help")])
    path = find_recipe(arguments[0])
    recipe = read_recipe(path)
    if "stages" not in recipe:
        return parse([command_of(path, recipe), "--recipe", str(path), *arguments[1:]])
    return RunOptions, {"recipe": path} | _stage_overrides(parser, arguments[1:])


def _stage_overrides(parser: _Parser, words: Sequence[str]) -> dict[str, Any]:
    """Read `--name value ...`, `--name=value`, `--switch` and `--no-switch`. A name may begin with `stage.`."""
    typed: dict[str, list[str]] = {}
    for word in words:
        if word.startswith("--"):
            name, equals_sign, value = word.partition("=")
            values = typed.setdefault(keyword(name), [])
            if equals_sign:
                values.append(value)
        elif not typed:
            parser.error(f"{word} follows no option")
        else:
            values.append(word)
    switches = {
        name for kind in COMMANDS.values() for name, field in kind.model_fields.items() if field.annotation is bool
    }
    given: dict[str, Any] = {}
    for name, values in typed.items():
        without_no = re.sub(r"\bno_", "", name)
        if values:
            given[name] = values[0] if len(values) == 1 else values
        elif without_no.rpartition(".")[2] in switches:
            given[without_no] = without_no == name
        else:
            parser.error(f"{flag(name)} needs a value")
    return given


def _top_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="align", description="Align language models with feedback, on one machine.")
    parser.add_argument("--version", action="version", version=f"align {align.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, kind in COMMANDS.items():
        commands.add_parser(name, help=kind.__doc__)
    return parser


def _command_parser(kind: type[Options]) -> argparse.ArgumentParser:
    parser = _Parser(
        prog=f"align {kind.command}", usage="%(prog)s [options]", description=kind.__doc__, allow_abbrev=False
    )
    required = parser.add_argument_group("required, here or in the recipe")
    optional = parser.add_argument_group("optional")
    optional.add_argument(
        "--recipe", metavar="FILE", help="A YAML file of these options. The command line overrides it."
    )
    for name, field in ordered_fields(kind).items():
        settings: dict[str, Any] = {"help": describe(field).replace("%", "%%")}
        if POSITIONAL.get(kind.command) == name:
            parser.usage = f"%(prog)s {name.upper()} [options]"
            required.add_argument(
                name, metavar=name.upper(), nargs="*" if name in TAKE_SEVERAL_VALUES else "?", **settings
            )
            continue
        if field.annotation is bool:
            settings["action"] = argparse.BooleanOptionalAction
        else:
            settings["metavar"] = name.rpartition("_")[2].upper()
        if name in TAKE_SEVERAL_VALUES:
            settings |= {"nargs": "+", "action": "extend"}
        group = required if field.is_required() else optional
        group.add_argument(flag(name), **settings)
    return parser


def ordered_fields(kind: type[Options]) -> dict[str, FieldInfo]:
    """Return the required options, then the command's own, then those that it shares."""
    own = list(kind.__annotations__)
    return dict(sorted(kind.model_fields.items(), key=lambda item: (not item[1].is_required(), item[0] not in own)))


def describe(field: FieldInfo) -> str:
    """Return an option's help text, with its default unless that is nothing or off."""
    default = field.default
    if field.is_required() or default is False or default in (None, {}, []):
        return str(field.description)
    shown = default.as_posix() if isinstance(default, Path) else str(default).lower().strip("[]").replace(" ", "")
    return f"{field.description} Default: {shown}."
