"""Time TRL on one workload, and print the seconds. It runs in the peer's own environment.

python trl_peer.py WORKLOAD ROWS.jsonl PRECISION STEPS MICRO_BATCH
"""

import os
import statistics
import sys
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import transformers
import trl
from datasets import load_dataset
from workloads import PREPARING, recipe


class StepClock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.ends.append(time.perf_counter())


def measure(workload: str, rows: Path, precision: str, steps: int, micro: int) -> float:
    work, clock = recipe(workload), StepClock()
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        work["model"], padding_side="left" if work["command"] == "ppo" else "right"
    )
    tokenizer.pad_token = "<empty_output>" if tokenizer.chat_template else tokenizer.eos_token
    frozen = torch.bfloat16 if precision == "bf16" else torch.float32

    def policy(dtype: torch.dtype = torch.float32) -> Any:
        return transformers.AutoModelForCausalLM.from_pretrained(work["model"], dtype=dtype)

    def scorer(dtype: torch.dtype = torch.float32) -> Any:
        kind = transformers.AutoModelForSequenceClassification
        return kind.from_pretrained(work["model"], num_labels=1, dtype=dtype, pad_token_id=tokenizer.pad_token_id)

    def prompt_ids(row: dict[str, Any]) -> dict[str, Any]:
        if isinstance(row["prompt"], str):
            return {"input_ids": tokenizer(row["prompt"]).input_ids}
        return {
            "input_ids": tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True, return_dict=False)
        }

    options = {
        "output_dir": str(rows.parent / "trl"),
        "per_device_train_batch_size": micro,
        "gradient_accumulation_steps": work["batch_size"] // micro,
        "learning_rate": float(work["learning_rate"]),
        "bf16": precision == "bf16",
        "use_cpu": not torch.cuda.is_available(),
        "gradient_checkpointing": False,
        "optim": "adamw_torch_fused",
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    dataset = load_dataset("json", data_files=str(rows), split="train", cache_dir=str(rows.parent / "cache"))
    parts = {"processing_class": tokenizer, "callbacks": [clock]}
    if work["command"] == "reward":
        model, began = scorer(), time.perf_counter()
        processes = os.cpu_count() if workload in PREPARING else None
        config = trl.RewardConfig(max_steps=steps, max_length=work["max_length"], dataset_num_proc=processes, **options)
        trainer = trl.RewardTrainer(model, args=config, train_dataset=dataset, **parts)
        if workload in PREPARING:
            return time.perf_counter() - began
    else:
        from trl.experimental.ppo import PPOConfig, PPOTrainer

        config = PPOConfig(
            total_episodes=work["batch_size"] * steps,
            num_ppo_epochs=work["epochs"],
            response_length=work["max_new_tokens"],
            temperature=1.0,
            stop_token="eos",
            num_sample_generations=0,
            local_rollout_forward_batch_size=work["batch_size"],
            **options,
        )
        dataset = dataset.map(prompt_ids, remove_columns=["prompt"])
        models = {
            "model": policy(),
            "ref_model": policy(frozen),
            "reward_model": scorer(frozen),
            "value_model": scorer(),
        }
        trainer = PPOTrainer(config, train_dataset=dataset, eval_dataset=dataset, **models, **parts)
    trainer.train()
    return statistics.mean(after - before for before, after in pairwise(clock.ends))


if __name__ == "__main__":
    print(measure(sys.argv[1], Path(sys.argv[2]), sys.argv[3], int(sys.argv[4]), int(sys.argv[5])))
