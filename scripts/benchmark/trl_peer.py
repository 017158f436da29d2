"""Time TRL on the recipe `work.json` and the rows `rows.jsonl` of a folder. It runs in the peers' own environment.

python trl_peer.py FOLDER MICRO_BATCH [prepare|save]
"""

import json
import os
import statistics
import sys
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
import trl
from datasets import load_dataset


class StepClock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.marks: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.marks.append(time.perf_counter())

    on_train_begin = on_step_end


def build(folder: Path, micro: int, **changes: Any) -> Any:
    work = json.loads((folder / "work.json").read_bytes())
    command, rows = work["command"], work["batch_size"] * work.get("group_size", 1)
    side = "left" if command in ("ppo", "grpo") else "right"
    tokenizer = transformers.AutoTokenizer.from_pretrained(work["model"], padding_side=side)
    tokenizer.pad_token = "<empty_output>" if "<empty_output>" in tokenizer.get_vocab() else tokenizer.eos_token
    frozen = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}[work["precision"]]
    rank = work.get("lora_rank")
    trained = frozen if rank else torch.float32
    stored = {}
    if work.get("load_in_4bit"):
        stored["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=frozen
        )

    def adapter(**settings: Any) -> Any:
        return peft.LoraConfig(r=rank, lora_alpha=32, target_modules="all-linear", **settings)

    def trainable(model: Any) -> Any:
        """On a CPU, bitsandbytes would rearrange its weights for sampling, and their gradients would then be wrong."""
        for layer in model.modules():
            layer.support_avx512bf16_for_cpu = False
        return model

    def policy(dtype: torch.dtype = trained) -> Any:
        return trainable(transformers.AutoModelForCausalLM.from_pretrained(work["model"], dtype=dtype, **stored))

    def frozen_scorer(dtype: torch.dtype) -> Any:
        kind = transformers.AutoModelForSequenceClassification
        name = work["model"] if rank else work.get("reward", work["model"])  # TRL cannot share a trunk
        return kind.from_pretrained(name, num_labels=1, dtype=dtype, pad_token_id=tokenizer.pad_token_id, **stored)

    def scorer() -> Any:
        return trainable(frozen_scorer(trained))

    def prompt_ids(row: dict[str, Any]) -> dict[str, Any]:
        if isinstance(row["prompt"], str):
            return {"input_ids": tokenizer(row["prompt"]).input_ids}
        return {
            "input_ids": tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True, return_dict=False)
        }

    options = {
        "output_dir": str(folder / "trl"),
        "per_device_train_batch_size": min(micro, rows),
        "gradient_accumulation_steps": rows // min(micro, rows),
        "learning_rate": float(work["learning_rate"]),
        "bf16": work["precision"] == "bf16",
        "fp16": work["precision"] == "fp16",
        "use_cpu": not torch.cuda.is_available(),
        "gradient_checkpointing": False,
        "optim": "adamw_torch_fused",
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    } | changes
    dataset = load_dataset(
        "json", data_files=str(folder / "rows.jsonl"), split="train", cache_dir=str(folder / "cache")
    )
    if command == "ppo":
        from trl.experimental.ppo import PPOConfig, PPOTrainer

        config = PPOConfig(
            total_episodes=rows * work["steps"],
            num_ppo_epochs=work["epochs"],
            response_length=work["max_new_tokens"],
            temperature=1.0,
            stop_token="eos",
            num_sample_generations=0,
            local_rollout_forward_batch_size=rows,
            **options,
        )
        dataset = dataset.map(prompt_ids, remove_columns=["prompt"])
        models = {
            "model": policy(),
            "ref_model": None if rank else policy(frozen),
            "reward_model": frozen_scorer(frozen),
            "value_model": peft.get_peft_model(scorer(), adapter(task_type="SEQ_CLS")).base_model.model
            if rank
            else scorer(),
            "peft_config": adapter(task_type="CAUSAL_LM") if rank else None,
        }
        return lambda **parts: PPOTrainer(
            config, tokenizer, train_dataset=dataset, eval_dataset=dataset, **models, **parts
        )

    options["max_steps"], given = work["steps"], {"processing_class": tokenizer, "train_dataset": dataset}
    if rank:
        given["peft_config"] = adapter()
    if command == "grpo":
        options |= {
            "num_generations": work["group_size"],
            "max_completion_length": work["max_new_tokens"],
            "beta": 0.04,
        }
        given["reward_funcs"] = lambda completions, **_: [float(len(turns[0]["content"])) for turns in completions]
    else:
        options["max_length"] = work["max_length"]
    if command == "dpo" and not rank:
        given["ref_model"] = policy(frozen)
    name, model = "Reward" if command == "reward" else command.upper(), scorer() if command == "reward" else policy()
    return lambda **parts: getattr(trl, f"{name}Trainer")(
        model, args=getattr(trl, f"{name}Config")(**options), **given, **parts
    )


def measure(folder: Path, micro: int, mode: str = "") -> dict[str, float]:
    make, clock = (
        build(folder, micro, **({"dataset_num_proc": os.cpu_count()} if mode == "prepare" else {})),
        StepClock(),
    )
    began, trainer = time.perf_counter(), make(callbacks=[clock])
    if mode == "prepare":
        return {"seconds": time.perf_counter() - began}
    trainer.train()
    if mode == "save":
        trainer.save_model(str(folder / "trained"))
    steps = [after - before for before, after in pairwise(clock.marks)]
    on_gpu = {"peak": torch.cuda.max_memory_reserved() / 2**30} if torch.cuda.is_available() else {}
    return {"seconds": statistics.mean(steps[1:]), "train_seconds": sum(steps)} | on_gpu


if __name__ == "__main__":
    print(json.dumps(measure(Path(sys.argv[1]), int(sys.argv[2]), *sys.argv[3:])))
