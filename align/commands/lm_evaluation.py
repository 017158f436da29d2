"""`align eval` on a language model. Its run supplies the defaults, but never a function or trust in remote code."""

import itertools
import sys
from dataclasses import replace
from pathlib import Path

from align import data, lm
from align.data.files.sources import HELD_OUT
from align.data.layouts.layout import RequiredContent
from align.data.prepare import length_limit
from align.errors import UserError
from align.evaluation import PolicyComparison, judge_reward_model
from align.options import EvalOptions, resolve
from align.options.recipes import PYTHON_ROWS, flag
from align.options.shared import DatasetOptions, LanguageTraining, is_none, listed
from align.options.stored import INPUTS, product_folder, whereabouts
from align.records import Example, Metrics
from align.rewards import FunctionReward, ModelReward, load_any_judges
from align.runs.examples import before_and_after
from align.runs.fingerprints import content_digest, local_path
from align.stored.pretrained import Pretrained
from align.stored.runs import read_summary
from align.system.functions import is_own_code, names_a_function
from align.system.hardware import Hardware
from align.system.terminal import say

DEFAULT_EXAMPLES = 1000  # for a reward model
DEFAULT_REPLIES = 256  # for a policy
FROM_THE_RUN = ("max_length", "max_new_tokens", "temperature", "stop", "skip_bad_rows", "template_date")


def evaluate_language_model(options: EvalOptions) -> Metrics:
    pretrained = Pretrained.find(options.model, options.trust_remote_code)
    folders = (Path(options.model), Path(options.model).parent)
    runs = [run for run in folders if (run / "summary.json").is_file() and product_folder(run).exists()]
    summary = _with_inputs_found(runs[0]) if runs else {}
    run = summary.get("options", {})
    unset = {name: run[name] for name in FROM_THE_RUN if name in run and name not in options.model_fields_set}
    if run.get("max_length") == length_limit(None, pretrained.context or sys.maxsize, run.get("max_new_tokens")):
        unset.pop("max_length", None)  # the default, which leaves room for this command's --max-new-tokens
    options = resolve(EvalOptions, {name: getattr(options, name) for name in options.model_fields_set} | unset)
    evaluate = _evaluate_reward_model if pretrained.is_classifier else _evaluate_policy
    results = evaluate(pretrained, options, summary)
    if examples := before_and_after(results.pop("samples")):
        results["before_and_after"] = examples
    return results


def _with_inputs_found(run: Path) -> Metrics:
    """Return a run's summary, with each input under a name that has the same content from here, if there is one."""
    summary = read_summary(run)
    options = summary["options"]
    for option in set(INPUTS) & set(options):
        choices = [whereabouts(name, summary, run) for name in listed(options[option])]
        if all(len(names) == 1 for names in choices):
            continue
        stored = summary["inputs"].get(f"the content of {flag(option)}")
        for names in itertools.product(*choices):
            if content_digest(names, run.resolve()) == stored:
                options[option] = list(names) if isinstance(options[option], list) else names[0]
                break
    return summary


def _examples(
    options: EvalOptions, summary: Metrics, need: RequiredContent, skipped: data.SkippedRows
) -> tuple[list[Example], bool]:
    """Return the examples, and whether they are a run's held-out ones, of which some picked its best step."""
    run = summary.get("options", {})
    if options.data is not None:
        given = options.data if isinstance(options.data, list) else [options.data]
        is_local = all(local_path(each) for each in given if isinstance(each, str))
        has_same_content = content_digest(options.data) == summary.get("inputs", {}).get("the content of --data")
        if not (has_same_content and (is_local or options.data == run["data"])):
            return data.read(options.data, options, need, skipped, HELD_OUT).examples, False
        say("--data is what this run trained on, so only the part that it held out is used.")
    typed = {name: getattr(options, name) for name in options.model_fields_set & set(DatasetOptions.model_fields)}
    names = [*DatasetOptions.model_fields, "eval_data", "eval_fraction"]
    settings = {name: run[name] for name in names if name in run} | typed
    sources = [settings.get(name) for name in ("data", "eval_data")]
    if "eval_data" not in settings or any(is_none(each) or each == PYTHON_ROWS for each in sources):
        raise UserError(f"{options.model} does not say where held-out data is. Name some with --data.")
    return data.read_splits(LanguageTraining(out=Path(), **settings), need, skipped)[1], True


def _evaluate_reward_model(pretrained: Pretrained, options: EvalOptions, summary: Metrics) -> Metrics:
    skipped = data.SkippedRows(options.skip_bad_rows)
    reward = ModelReward(pretrained, options.reward_label, Hardware.of(options))
    examples, is_held_out = _examples(options, summary, "preferences", skipped)
    comparisons = data.comparisons(examples, reward.renderer, options.max_length, skipped)
    data.require_rows(comparisons, options.data or options.model, skipped)
    if is_held_out:
        _validation, comparisons = data.split_held_out(comparisons)
    comparisons = comparisons[: options.eval_size or DEFAULT_EXAMPLES]
    return judge_reward_model(reward.of_groups, comparisons)


def _evaluate_policy(pretrained: Pretrained, options: EvalOptions, summary: Metrics) -> Metrics:
    run = summary.get("options", {})
    start = options.reference or run.get("model")
    if start is None:
        raise UserError(f"{options.model} is not a run folder, so name the model to compare it with: --reference.")
    if options.reference is None:
        _require_unchanged(summary, "model", "--reference")
    if options.reward is None and run.get("reward") is not None:
        options = _with_the_runs_reward(options, summary)
    reference = Pretrained.find(start, options.trust_remote_code)
    hardware = Hardware.of(options)
    renderer = data.Renderer(pretrained, options)
    skipped = data.SkippedRows(options.skip_bad_rows)
    if not renderer.same_tokens(data.Renderer(reference)):
        raise UserError(f"{start} has another tokenizer than {options.model}, so the two cannot be compared by token.")
    examples, is_held_out = _examples(options, summary, "prompts", skipped)
    prompts = data.prompts(data.distinct_prompts(examples, skipped), renderer, options, skipped, training=True)
    data.require_rows(prompts, options.data or options.model, skipped)
    if is_held_out:
        _validation, prompts = data.split_held_out(prompts)
    judges = load_any_judges(options, hardware, [prompt.example for prompt in prompts])
    policy = lm.load_policy(pretrained, hardware)
    if options.reference is None:  # the run began from these weights as it loaded them
        hardware = replace(hardware, in_4bit=policy.trunk.hardware.in_4bit)
    before = lm.load_policy(reference, hardware)
    policy.temperature = before.temperature = options.temperature
    size = options.eval_size or DEFAULT_REPLIES
    key = (options.seed, "evaluation", 0)
    return PolicyComparison(before, renderer, judges, prompts, size, options.max_new_tokens, key).compare(policy)


def _with_the_runs_reward(options: EvalOptions, summary: Metrics) -> EvalOptions:
    run = summary["options"]
    named = listed(run["reward"])
    if own := list(filter(is_own_code, named)):
        say(f"The run's reward was {own[0]}, and is not run unasked. Name it with --reward to score the replies.")
        return options
    _require_unchanged(summary, "reward", "--reward")
    asked = [FunctionReward(name, {}).function for name in named if names_a_function(name)]
    settings = {name: value for name, value in run["settings"].items() if any(each.takes(name) for each in asked)}
    changes = {"reward": run["reward"], "reward_label": options.reward_label or run["reward_label"]}
    weights = options.reward_weights or run.get("reward_weights", [])
    return options.model_copy(update=changes | {"reward_weights": weights, "settings": settings | options.settings})


def _require_unchanged(summary: Metrics, name: str, remedy: str) -> None:
    """A folder that the run named may since have been trained again."""
    source = summary["options"][name]
    if content_digest(source) != summary["inputs"][f"the content of --{name}"]:
        raise UserError(f"{source} is gone, or has changed since the run. Name the model to use with {remedy}.")
