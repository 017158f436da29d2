"""Checking all of a recipe's stages before the first starts, as far as that can be done without their outputs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from align import algorithms, data
from align.data.files.sources import HELD_OUT
from align.data.layouts.layout import RequiredContent
from align.errors import UserError
from align.objectives import Objective
from align.options import AgentOptions, EvalOptions, ScoreOptions, as_recipe
from align.options.chains import OUTPUT_SUFFIXES, Stage
from align.options.recipes import MODEL_OPTIONS, PYTHON_ROWS, flag
from align.options.shared import DatasetOptions, LearnerOptions, SamplingOptions, is_none, listed
from align.options.training import Offline, Online, PreferenceOptions
from align.records import Example
from align.rewards import FunctionReward
from align.runs.trackers import check_installed
from align.stored.pretrained import Pretrained
from align.stored.runs import is_agent
from align.system.functions import is_own_code, names_a_function, refuse_unused
from align.system.hardware import Hardware
from align.system.terminal import say
from align.trainers.memory import Planner

ROW_WRITERS = ("pairs", "sample", "score")


def check_stages(path: Path, stages: Sequence[Stage]) -> None:
    preflight = _Preflight(stages)
    for stage in stages:
        try:
            preflight.check(stage)
        except UserError as error:
            raise UserError(f"{path}, stage {stage.name}: {error}") from error


class _Preflight:
    def __init__(self, stages: Sequence[Stage]) -> None:
        self.stages = {stage.name: stage for stage in stages}
        self._read_already: dict[str, list[Example]] = {}

    def check(self, stage: Stage) -> None:
        options: Any = stage.options
        self._check_references(stage)
        if isinstance(options, LearnerOptions):
            check_installed(options)
        if isinstance(options, AgentOptions):
            from align.agents import make_agent

            make_agent(options).envs.close()
            return
        if is_agent(str(getattr(options, "model", ""))):
            return
        Hardware.of(options)  # refuses a device that is not there
        examples = self._read(stage, "data") + self._read(stage, "eval_data")
        self._check_functions(options, examples)
        self._check_models(options)
        self._check_template(options)
        if isinstance(options, EvalOptions):
            self._check_evaluation(options)
        if isinstance(options, Offline | Online):
            self._check_memory(stage.name, options)

    def _check_references(self, stage: Stage) -> None:
        for option, producers in _allowed_producers(stage.options.command).items():
            for source in stage.sources(option):
                command = self.stages[source].options.command
                if command not in producers:
                    raise UserError(
                        f"{flag(option)} cannot take the output of {command}, only of {', '.join(producers)}."
                    )

    def _read(self, stage: Stage, option: str) -> list[Example]:
        """Read the data that no stage is yet to write. Stages that read one source in one way share the reading."""
        options: Any = stage.options
        source = getattr(options, option, None)
        if stage.has_reference(option):
            as_written = listed(stage.written[option])
            source = [name for name, written in zip(listed(source), as_written, strict=True) if name == written]
        if source is None or is_none(source) or source == []:
            return []
        content = _required_content(options)
        identity = id(source) if as_recipe(options)[option] == PYTHON_ROWS else source
        settings = [getattr(options, name) for name in DatasetOptions.model_fields if name != "data"]
        key = repr([content, identity, settings])
        if key not in self._read_already:
            skipped = data.SkippedRows(options.skip_bad_rows)
            if option == "eval_data":
                found = data.read(source, options, content, skipped, HELD_OUT)
            else:
                found = data.read(source, options, content, skipped)
            skipped.check()
            self._read_already[key] = found.examples
        return self._read_already[key]

    def _check_functions(self, options: Any, examples: list[Example]) -> None:
        """Load the user's losses and rewards, each of which refuses arguments that it cannot be given."""
        if isinstance(options, PreferenceOptions):
            algorithms.find(options.command).trainer_class.make_objective(options)
        functions = list(Objective(options).functions) if isinstance(options, Online) else []
        for option in MODEL_OPTIONS:
            for name in filter(names_a_function, listed(getattr(options, option, None))):
                reward = FunctionReward(name, options.settings)
                reward.check(examples)
                functions.append(reward.function)
        if isinstance(options, Online):
            refuse_unused(options.settings, functions)

    def _check_models(self, options: Any) -> None:
        must_score = ("reward", "judge") if isinstance(options, Online) else ("reward",)
        for option in MODEL_OPTIONS:
            for name in listed(getattr(options, option, None)):
                stand_in = self._stand_in(name)
                if names_a_function(name) or stand_in is None:
                    continue
                pretrained = Pretrained.find(stand_in, options.trust_remote_code)
                if stand_in == name:
                    is_reward_model = pretrained.is_classifier
                else:
                    is_reward_model = self._producer(name).command in algorithms.reward_model_trainers()
                if option in must_score and not is_reward_model:
                    raise UserError(f"{flag(option)} {name} is not a reward model or sequence classifier.")

    def _check_template(self, options: Any) -> None:
        model = self._stand_in(getattr(options, "model", None))
        if model is None:
            return
        renderer = data.Renderer(Pretrained.find(model, options.trust_remote_code), options)
        if isinstance(options, SamplingOptions) and not isinstance(options, EvalOptions):
            data.prompts([], renderer, options, data.SkippedRows())  # refuses a reply that leaves no room for a prompt

    def _check_evaluation(self, options: EvalOptions) -> None:
        """What an evaluation leaves unsaid must come from the stage that trains its model."""
        run = self._producer(options.model)
        if not isinstance(run, Offline | Online):
            return
        if options.data in (None, run.data) and is_none(run.eval_data):
            raise UserError("its model's stage holds no data out, so it needs --data of its own.")
        needs_a_judge = algorithms.find(run.command).trains_policy and not (options.reward or options.judge)
        rewards = listed(getattr(run, "reward", None))
        if needs_a_judge and (not rewards or any(map(is_own_code, rewards))):
            raise UserError("name the judge with --reward or --judge. A stage's own functions are not run unasked.")

    def _check_memory(self, stage_name: str, options: Offline | Online) -> None:
        def shares_the_trunk(name: Any) -> bool:
            producer = self._producer(name)
            return bool(producer and options.lora_rank and producer.lora_rank and producer.model == options.model)

        stand_ins = {"model": self._stand_in(options.model)}
        if isinstance(options, Online):
            for option in ("reward", "judge"):
                names = listed(getattr(options, option))
                stand_ins[option] = [self._stand_in(name) for name in names if not shares_the_trunk(name)]
        planner = Planner(options.model_copy(update=stand_ins))
        if options.dry_run:
            say(f"Stage {stage_name}. {planner.describe(planner.best_fit())}", result=True)
        else:
            planner.check()

    def _producer(self, name: Any) -> Any:
        """Return the options of the stage that is to train this model, or None if no stage is."""
        if isinstance(name, str):
            for stage in self.stages.values():
                if stage.options.command not in OUTPUT_SUFFIXES and Path(name).is_relative_to(stage.output):
                    return stage.options
        return None

    def _stand_in(self, name: Any) -> Any:
        """For a model that a stage is yet to train, return the one it starts from: it has that shape and tokenizer."""
        producer = self._producer(name)
        return name if producer is None else self._stand_in(getattr(producer, "model", None))


def _allowed_producers(command: str) -> dict[str, Sequence[str]]:
    """Return, for each option of this command, the commands whose output it can take."""
    policies = algorithms.policy_trainers()
    reward_models = algorithms.reward_model_trainers()
    takes_any_model = command == "eval" or command in reward_models
    return {
        "model": [*policies, *reward_models, "agent"] if takes_any_model else policies,
        "reward": reward_models,
        "reference": policies,
        "judge": policies + reward_models,
        "data": ROW_WRITERS,
        "eval_data": ROW_WRITERS,
    }


def _required_content(options: Any) -> RequiredContent:
    if options.command in algorithms.names():
        return algorithms.find(options.command).data
    return "replies" if isinstance(options, ScoreOptions) else "prompts"
