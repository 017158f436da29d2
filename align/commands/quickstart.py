"""The whole of RLHF on a small model, with no dataset to find.

distilgpt2 continues film-review openings, and a sentiment classifier stands in for the people who would compare its
replies. A reward model learns those preferences, and PPO sees only that reward model. Last, the classifier judges
replies to openings that neither stage was trained on.
"""

from importlib.resources import as_file, files
from pathlib import Path
from typing import Any

from align import report, runs
from align.commands.rows import make_pairs, score
from align.commands.training import train_ppo, train_reward
from align.hardware import Hardware
from align.options import QuickstartOptions, resolve
from align.records import Metrics
from align.run_files import read_log
from align.terminal import say

MODEL = "distilbert/distilgpt2"
JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

REPLIES = {"model": MODEL, "max_new_tokens": 16}
PAIRS = {"group_size": 4}
REWARD = {"model": MODEL, "batch_size": 36, "learning_rate": 1.5e-4, "eval_fraction": 0.2}
PPO = {"steps": 18, "batch_size": 32, "learning_rate": 6e-5, "beta": 0.05, "eval_fraction": 0.2, "eval_size": 192}
EXAMPLES = 5


def quickstart(**given: Any) -> Metrics:
    """Returns the summary. Stages that are finished are not run again. See `align.options.QuickstartOptions`."""
    options = resolve(QuickstartOptions, given)
    folder = runs.RunFolder(options)
    if folder.finished:
        return folder.summary
    engine = {"device": options.device, "precision": options.precision, "micro_tokens": options.micro_tokens}
    sampling = engine | REPLIES | {"seed": options.seed}
    training = engine | {"seed": options.seed, "checkpoint_minutes": options.checkpoint_minutes}
    pairs, reward_out, ppo_out = (folder.path / name for name in ("pairs.jsonl", "reward", "ppo"))

    Hardware.of(options)  # a device that is not here is refused before anything is written
    with (
        as_file(files("align.commands") / "openings.txt") as openings,
        folder.claimed({}, also=(pairs, reward_out, ppo_out)),
    ):
        say("1/4 Sampling replies, for a sentiment classifier to label as pairs")
        if not pairs.exists():
            make_pairs(data=openings, reward=JUDGE, to=pairs, **sampling | PAIRS)
        say("2/4 Training a reward model on the pairs")
        reward = train_reward(data=pairs, out=reward_out, **training | REWARD)
        say("3/4 PPO against that reward model")
        ppo = train_ppo(data=openings, reward=reward_out, out=ppo_out, **training | sampling | PPO)
        say("4/4 The classifier's verdict on held-out openings")
        verdict, examples = _verdict(ppo_out, engine)
        results = verdict | ppo["eval"] | {"reward_model_accuracy": reward["eval"]["accuracy"]}
        seconds = reward["train_seconds"] + ppo["train_seconds"]
        summary = {name: ppo[name] for name in ("status", "steps", "best_step")} | {
            "eval": results,
            "examples": examples,
        }
        findings = report.review(folder.path, folder.summary | summary)
        folder.report(**summary, train_seconds=round(seconds, 3), verdict=findings)
    return folder.summary


def _verdict(run: Path, engine: dict[str, Any]) -> tuple[Metrics, list[Metrics]]:
    """The share of favourable replies among those that PPO's own evaluation sampled, and the first few openings'."""
    samples = read_log(run / "samples.jsonl")
    rows = score(data=[row for row in samples if "held_out" in row], reward=JUDGE, **engine)
    verdict: Metrics = {}
    examples: dict[str, Metrics] = {}
    for when in ("before", "after"):
        replies = [row for row in rows if row["held_out"] == when]
        verdict[f"favourable_{when}"] = sum(row["score"] > 0 for row in replies) / len(replies)
        for row in replies:
            examples.setdefault(row["prompt"], {"prompt": row["prompt"]}).setdefault(when, row["response"])
    return verdict, list(examples.values())[:EXAMPLES]
