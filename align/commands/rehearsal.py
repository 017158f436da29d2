"""Checking all of a recipe's stages before the first starts, as far as that can be done without their outputs."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from align import data
from align.data.files.sources import HELD_OUT
from align.data.layouts.layout import RequiredContent
from align.errors import UserError
from align.objectives import Objective, PairObjective
from align.options import AgentOptions, EvalOptions, as_recipe
from align.options.chains import FILES, Stage
from align.options.recipes import flag
from align.options.shared import DatasetOptions, LearnerOptions, SamplingOptions, is_none, listed
from align.options.stored import POLICIES
from align.options.training import Offline, Online, PreferenceOptions
from align.records import Example
from align.rewards import FunctionReward
from align.runs.trackers import check_installed
from align.stored.pretrained import Pretrained
from align.stored.runs import is_agent
from align.system.functions import is_own_code, names_a_function, refuse_unused
from align.system.hardware import Hardware
from align.system.terminal import say
from align.trainers.memory import estimate, plan

NEEDS: dict[str, RequiredContent] = {
    "sft": "anything",
    "reward": "preferences",
    "dpo": "preferences",
    "score": "replies",
}
MAKERS = {  # by option, the commands whose output it can take
    "model": (*POLICIES, "reward", "agent"),
    "reward": ("reward",),
    "reference": POLICIES,
    "judge": (*POLICIES, "reward"),
    "data": ("pairs", "sample", "score"),
    "eval_data": ("pairs", "sample", "score"),
}


def rehearse(path: Path, stages: Sequence[Stage]) -> None:
    by_name, tables = {stage.name: stage for stage in stages}, dict[str, list[Example]]()
    for stage in stages:
        try:
            _check_references(stage, by_name)
            if isinstance(stage.options, LearnerOptions):
                check_installed(stage.options)
            if isinstance(stage.options, AgentOptions):
                from align.agents import make_agent

                make_agent(stage.options).envs.close()
            elif not is_agent(str(getattr(stage.options, "model", ""))):
                _check_inputs(stage, by_name, tables)
        except UserError as error:
            raise UserError(f"{path}, stage {stage.name}: {error}") from error


def _check_references(stage: Stage, stages: Mapping[str, Stage]) -> None:
    for option, makers in MAKERS.items():
        if option == "model" and stage.options.command not in ("reward", "eval"):
            makers = POLICIES
        for source in stage.sources(option):
            if (command := stages[source].options.command) not in makers:
                raise UserError(f"{flag(option)} cannot take the output of {command}, only of {', '.join(makers)}.")


def _maker(name: Any, stages: Mapping[str, Stage]) -> Any:
    """The options of the stage that is to train this model, if one is."""
    trained = (stage for stage in stages.values() if stage.options.command not in FILES and isinstance(name, str))
    return next((stage.options for stage in trained if Path(name).is_relative_to(stage.output)), None)


def _stand_in(name: Any, stages: Mapping[str, Stage]) -> Any:
    """A model that a stage is yet to train has the shape and tokenizer of the one that it starts from."""
    maker = _maker(name, stages)
    return name if maker is None else _stand_in(getattr(maker, "model", None), stages)


def _check_evaluation(options: EvalOptions, run: Any) -> None:
    """What it leaves unsaid must come from the `run` that it judges."""
    if options.data in (None, run.data) and is_none(run.eval_data):
        raise UserError("its model's stage holds no data out, so it needs --data of its own.")
    rewards = listed(getattr(run, "reward", None))
    if (
        run.command != "reward"
        and not (options.reward or options.judge)
        and (not rewards or any(map(is_own_code, rewards)))
    ):
        raise UserError("name the judge with --reward or --judge. A stage's own functions are not run unasked.")


def _check_inputs(stage: Stage, stages: Mapping[str, Stage], tables: dict[str, list[Example]]) -> None:
    options: Any = stage.options
    Hardware.of(options)
    examples = [each for option in ("data", "eval_data") for each in _examples(stage, option, tables)]
    functions = list(Objective(options).functions) if isinstance(options, Online) else []
    if isinstance(options, PreferenceOptions):
        PairObjective(options)
    for option in ("model", "reward", "judge", "reference"):
        for name in listed(getattr(options, option, None)):
            if names_a_function(name):
                functions.append((reward := FunctionReward(name, options.settings)).function)
                reward.check(examples)
            elif (known := _stand_in(name, stages)) is not None:
                found = Pretrained.find(known, options.trust_remote_code)
                scores = found.is_classifier if known == name else _maker(name, stages).command == "reward"
                if not scores and (option == "reward" or (option == "judge" and isinstance(options, Online))):
                    raise UserError(f"{flag(option)} {name} is not a reward model or sequence classifier.")
    if isinstance(options, Online):
        refuse_unused(options.settings, functions)
    if (model := _stand_in(getattr(options, "model", None), stages)) is not None:
        renderer = data.Renderer(Pretrained.find(model, options.trust_remote_code), options)
        if isinstance(options, SamplingOptions) and options.command != "eval":
            data.prompts([], renderer, options, data.SkippedRows())
    if isinstance(options, EvalOptions) and isinstance(run := _maker(options.model, stages), Offline | Online):
        _check_evaluation(options, run)
    if isinstance(options, Offline | Online):

        def loaded_apart(name: Any) -> bool:
            maker = _maker(name, stages)
            return not (maker and options.lora_rank and maker.lora_rank and maker.model == options.model)

        judges = {name: filter(loaded_apart, listed(getattr(options, name, None))) for name in ("reward", "judge")}
        known = {name: [_stand_in(each, stages) for each in names] for name, names in judges.items()}
        sized = options.model_copy(update={"model": model} | (known if isinstance(options, Online) else {}))
        if options.dry_run:
            say(f"Stage {stage.name}. {estimate(sized)}", result=True)
        else:
            plan(sized)


def _examples(stage: Stage, option: str, tables: dict[str, list[Example]]) -> list[Example]:
    """Stages that read one source in one way share the reading."""
    options: Any = stage.options
    source, need = getattr(options, option, None), NEEDS.get(options.command, "prompts")
    if stage.refers(option):
        source = [
            name for name, text in zip(listed(source), listed(stage.written[option]), strict=True) if name == text
        ]
    if source is None or is_none(source) or source == []:
        return []
    reading = [getattr(options, name) for name in DatasetOptions.model_fields if name != "data"]
    key = repr([need, source if as_recipe(options)[option] != "<rows in Python>" else id(source), reading])
    if key not in tables:
        skipped = data.SkippedRows(options.skip_bad_rows)
        tables[key] = data.read(source, options, need, skipped, *[HELD_OUT] * (option == "eval_data")).examples
        skipped.check()
    return tables[key]
