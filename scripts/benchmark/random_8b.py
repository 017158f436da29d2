"""Write a random model of Qwen3-8B's shape in bf16, which is 16 GB. It is made a file at a time.

python random_8b.py FOLDER
"""

import sys
from pathlib import Path

import torch
import transformers
from workloads import ROOT

from align.lm.weights.weight_files import write_weights

sys.path.append(str(ROOT))

from tests import tiny


def main(folder: str) -> None:
    config = transformers.Qwen3Config(**tiny.REAL_SHAPES["8B"], bos_token_id=0, eos_token_id=1)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    torch.manual_seed(0)
    numbers = (config.initializer_range * torch.randn(2**24 + 1)).bfloat16()  # drawing them all would take minutes

    def value(weight: torch.Tensor) -> torch.Tensor:
        if weight.ndim == 1:
            return torch.ones_like(weight, device="cpu")
        shifted = numbers.roll(int(torch.randint(len(numbers), ())))
        return shifted.repeat(weight.numel() // len(numbers) + 1)[: weight.numel()].view(weight.shape).clone()

    Path(folder).mkdir(parents=True, exist_ok=True)
    write_weights(model, model.state_dict(keep_vars=True), value, Path(folder))
    tiny.tokenizer(tiny.CHATML).save_pretrained(folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
