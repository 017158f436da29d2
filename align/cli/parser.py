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
from align.options.recipes import flag, keyword, read_recipe
from align.options.resuming import stored_options, with_stored
from align.options.shared import LearnerOptions, Options

POSITIONAL = {"data": "data", "agent": "algorithm", "report": "runs"}  # by command, the option that needs no flag
SEVERAL = ("data", "eval_data", "runs", "reward", "stop")
RUN_HELP = (
    "Any option of its stages, such as --data, --steps or --dry-run, goes to every stage that takes it. --ppo.steps 20 "
    "sets it for the stage named ppo. --out is the run folder, and --restart discards what is in it."
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See {self.prog} --help.")


def parse(arguments: Sequence[str]) -> tuple[type[Options], dict[str, Any]]:
    """The command, and the options that override a recipe: those typed, and those that a resumed run supplies."""
    command = arguments[0] if arguments else "--help"
    if command.startswith("-"):
        _top_parser().parse_args([command])
    if command not in COMMANDS:
        raise UserError(f"There is no command {command}.{suggest(command, COMMANDS)} See align --help.")
    kind = exact = COMMANDS[command]
    if kind is RunOptions:
        return _parse_run(arguments[1:])
    if kind is AgentOptions:
        exact = _agent_kind(arguments[1:])
    given, unknown = _command_parser(exact).parse_known_args(arguments[1:])
    if unknown:
        word = unknown[0].partition("=")[0]
        raise UserError(f"align {exact.title()} has no option {word}.{suggest(word, map(flag, exact.model_fields))}")
    typed = {name: value for name, value in vars(given).items() if value not in (None, [])}
    return kind, with_stored(kind, typed) if issubclass(kind, LearnerOptions) else typed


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
    if "stages" not in (recipe := read_recipe(path)):
        return parse([command_of(path, recipe), "--recipe", str(path), *arguments[1:]])
    typed: dict[str, list[str]] = {}
    for word in arguments[1:]:
        if word.startswith("--"):
            name, sign, value = word.partition("=")
            values = typed.setdefault(keyword(name), [])
            values += [value] * bool(sign)
        elif not typed:
            parser.error(f"{word} follows no option")
        else:
            values.append(word)
    given: dict[str, Any] = {"recipe": path}
    switches = {
        name for kind in COMMANDS.values() for name, field in kind.model_fields.items() if field.annotation is bool
    }
    for name, values in typed.items():
        if values:
            given[name] = values[0] if len(values) == 1 else values
        elif (switch := re.sub(r"\bno_", "", name)).rpartition(".")[2] in switches:
            given[switch] = switch == name
        else:
            parser.error(f"{flag(name)} needs a value")
    return RunOptions, given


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
    needed = parser.add_argument_group("required, here or in the recipe")
    optional = parser.add_argument_group("optional")
    optional.add_argument(
        "--recipe", metavar="FILE", help="A YAML file of these options. The command line overrides it."
    )
    for name, field in ordered_fields(kind).items():
        settings: dict[str, Any] = {"help": describe(field).replace("%", "%%")}
        if POSITIONAL.get(kind.command) == name:
            parser.usage = f"%(prog)s {name.upper()} [options]"
            needed.add_argument(name, metavar=name.upper(), nargs="*" if name in SEVERAL else "?", **settings)
            continue
        if field.annotation is bool:
            settings["action"] = argparse.BooleanOptionalAction
        else:
            settings |= {
                "metavar": name.rpartition("_")[2].upper(),
                **({"nargs": "+", "action": "extend"} if name in SEVERAL else {}),
            }
        (needed if field.is_required() else optional).add_argument(flag(name), **settings)
    return parser


def ordered_fields(kind: type[Options]) -> dict[str, FieldInfo]:
    """The required options, then the command's own, then those that it shares."""
    own = list(kind.__annotations__)
    return dict(sorted(kind.model_fields.items(), key=lambda item: (not item[1].is_required(), item[0] not in own)))


def describe(field: FieldInfo) -> str:
    shown = not field.is_required() and field.default not in (None, {}, []) and field.default is not False
    default = (
        field.default.as_posix()
        if hasattr(field.default, "as_posix")
        else str(field.default).lower().strip("[]").replace(" ", "")
    )
    return f"{field.description}" + (f" Default: {default}." if shown else "")
