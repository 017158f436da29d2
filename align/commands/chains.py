"""`align run` and `align quickstart`: a recipe's stages in turn, each skipped once it is done."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from align import commands, report, runs
from align.commands.preflight import check_stages
from align.errors import UserError
from align.options import QuickstartOptions, as_recipe, resolve
from align.options.chains import Stage, chain, command_of, find_recipe
from align.options.recipes import read_recipe
from align.options.shared import CheckpointOptions
from align.options.stored import product_folder
from align.records import Metrics
from align.runs.examples import before_and_after
from align.runs.fingerprints import fingerprints
from align.runs.identity import MAY_CHANGE, same_value
from align.stored.runs import read_log
from align.system import processes
from align.system.terminal import say


def quickstart(**given: Any) -> Metrics:
    """Run the shipped recipe `quickstart`. See `align.options.QuickstartOptions`."""
    options = resolve(QuickstartOptions, given)
    return run_recipe("quickstart", **{name: getattr(options, name) for name in options.model_fields_set})


def run_recipe(recipe: str | Path, **given: Any) -> Any:
    """Run a recipe. One of a single command returns what that does, and one of stages returns its summary.

    An option goes to every stage that takes it. `**{"ppo.steps": 20}` sets one stage's.
    """
    path = find_recipe(recipe)
    values = read_recipe(path)
    if "stages" not in values:
        return commands.function(command_of(path, values))(recipe=path, **given)
    options, stages = chain(path, values, given)
    folder = runs.RunFolder(options, also=[stage.output for stage in stages])
    check_stages(path, stages)
    if any(getattr(stage.options, "dry_run", False) for stage in stages):
        return {}
    earlier = folder.summary.get("stages", {})
    with folder.claimed({}, {}, stages=earlier), _reviewing_a_stop(folder):
        for number, stage in enumerate(stages, 1):
            say(f"Stage {number} of {len(stages)}: {stage.name}")
            if isinstance(stage.options, CheckpointOptions):
                _run_training_stage(stage, folder)
            else:
                _run_file_stage(stage, folder)
            gc.collect()  # or its models could still be in memory when the next stage loads its own
        _summarise(stages, folder)
    return folder.summary


@contextmanager
def _reviewing_a_stop(folder: runs.RunFolder) -> Iterator[None]:
    """Have the chain's page say so, should any stage fail or be interrupted."""
    try:
        yield
    except BaseException as error:
        if processes.is_main():
            with suppress(UserError):  # there is no page until a stage has begun to train
                report.review(folder.path, folder.summary | folder.ending(error))
        raise


def _record_stage(folder: runs.RunFolder, stage: Stage, **facts: Any) -> None:
    folder.report(stages=folder.summary["stages"] | {stage.name: {"command": stage.options.command, **facts}})


def _run_training_stage(stage: Stage, folder: runs.RunFolder) -> None:
    """Run a stage that trains. Its own folder knows whether it is finished, or must resume."""
    _record_stage(folder, stage, status="running")
    try:
        summary = commands.function(stage.options.command)(**stage.given)
    except UserError as error:
        message = f"Stage {stage.name}: {error}"
        if "--restart" in message:
            message += f" --{stage.name}.restart discards this stage alone."
        raise UserError(message) from error
    _record_stage(
        folder, stage, **{name: summary[name] for name in ("status", "train_seconds", "steps", "best_step", "eval")}
    )


def _run_file_stage(stage: Stage, folder: runs.RunFolder) -> None:
    """Run a stage that writes a file, unless it has run with these inputs and the options that the user gives it."""
    options = {name: value for name, value in as_recipe(stage.options).items() if name not in (*MAY_CHANGE, "to")}
    inputs = fingerprints(stage.options, stage.output)
    before = folder.summary["stages"].get(stage.name, {})
    is_up_to_date = (
        before.get("status") == "finished"
        and before["inputs"] == inputs
        and all(same_value(name, before["options"].get(name), options.get(name)) for name in stage.written)
    )
    if is_up_to_date and processes.on_main(stage.output.exists)():
        say(f"{stage.output} is up to date.")
        return
    if not before and processes.on_main(stage.output.exists)():
        raise UserError(f"{stage.output} exists, and this recipe did not write it. Move it, or rename the stage.")
    _record_stage(folder, stage, status="running")
    result = commands.function(stage.options.command)(**stage.given | {"overwrite": True})
    figures = {"eval": result} if isinstance(result, dict) else {}
    _record_stage(folder, stage, status="finished", options=options, inputs=inputs, **figures)


def _summarise(stages: Sequence[Stage], folder: runs.RunFolder) -> None:
    """Write the chain's summary, with the figures of the last stage that has any and the page of the last to train."""
    done = {stage.name: folder.summary["stages"][stage.name] for stage in stages}
    results = [each["eval"] for each in done.values() if "eval" in each]
    seconds = round(sum(each.get("train_seconds", 0) for each in done.values()), 3)
    summary: Metrics = {"status": "finished", "stages": done, "train_seconds": seconds}
    summary["eval"] = results[-1] if results else {}
    trained = [stage for stage in stages if isinstance(stage.options, CheckpointOptions)]
    if trained:
        last = trained[-1]
        summary["model"] = str(product_folder(last.output))
        summary["steps"] = done[last.name]["steps"]
        summary["best_step"] = done[last.name]["best_step"]
        summary["verdict"] = processes.on_main(report.review)(folder.path, folder.summary | summary)
        summary["examples"] = processes.on_main(before_and_after)(read_log(last.output / "samples.jsonl"))
    folder.report(**summary)
