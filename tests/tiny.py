"""Tiny random models of real architectures, with a real byte-level BPE tokenizer, and small data to train them on."""

import json

import tokenizers
import torch
import transformers

from align import algorithms, lm
from align.options import COMMANDS
from align.records import Group
from align.stored.pretrained import Pretrained
from align.system.hardware import Hardware
from align.system.shards import whole

CHATML = (
    "{{ bos_token }}{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% if m.tool_calls %}{{ m.tool_calls[0].function | tojson }}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TRAINERS = ["sft", "reward", "dpo", "ppo", "grpo", "rloo"]
CORPUS = ["the film is good", "the film is bad", "a good story", "user assistant system", "what is the answer"] * 4

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "initializer_range": 0.2}
GROUPED = SIZES | {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 256}
MIXED = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}

# Windows are shorter than the tests' texts, caps are small enough to matter, and dropout is on.
ARCHITECTURES = {
    "gpt2": SIZES | {"n_positions": 256, "scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": SIZES | {"intermediate_size": 48, "hidden_dropout": 0.2},
    "llama": GROUPED | {"attention_dropout": 0.2},
    "qwen3": GROUPED | MIXED | {"use_sliding_window": True},
    "mistral": GROUPED | {"sliding_window": 5},
    "gemma2": GROUPED
    | MIXED
    | {"attn_logit_softcapping": 0.7, "final_logit_softcapping": 1.5, "query_pre_attn_scalar": 4},
    "olmo2": GROUPED,  # its angles stay in fp32
    "bloom": SIZES,
    "phi": SIZES | {"intermediate_size": 48},  # a bias in the output layer
    "granite": GROUPED | {"logits_scaling": 3.0},
    "gpt_oss": GROUPED | MIXED | {"num_local_experts": 2, "num_experts_per_tok": 1},  # attention sinks
    "phimoe": GROUPED | {"sliding_window": 5, "num_local_experts": 2},  # its window is only in the mask
    "xglm": {"d_model": 32, "num_layers": 2, "attention_heads": 4, "ffn_dim": 48},  # adds a table of positions
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
    "bert": SIZES | {"intermediate_size": 48, "max_position_embeddings": 64},
}


# Qwen2.5's and Qwen3-8B's, for runs that need real sizes and no network.
_QWEN = {"vocab_size": 151936, "tie_word_embeddings": True, "max_position_embeddings": 32768}
_NAMES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
REAL_SHAPES = {
    "0.5B": _QWEN | dict(zip(_NAMES, (896, 4864, 24, 14, 2), strict=True)),
    "1.5B": _QWEN | dict(zip(_NAMES, (1536, 8960, 28, 12, 2), strict=True)),
    "7B": _QWEN | dict(zip(_NAMES, (3584, 18944, 28, 28, 4), strict=True)) | {"tie_word_embeddings": False},
    "8B": _QWEN | dict(zip(_NAMES, (4096, 12288, 36, 32, 8), strict=True)) | {"tie_word_embeddings": False},
}
LFM2_350M = dict(zip(_NAMES, (1024, 6656, 16, 16, 8), strict=True)) | {"full_attn_idxs": [2, 5, 8, 10, 12, 14]}


def tokenizer(chat_template=None):
    """It pads with its stop token, as SmolLM2's does."""
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        special_tokens=["<s>", "<|im_end|>", "<|im_start|>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator(CORPUS, trainer)
    core.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<s>",
        eos_token="<|im_end|>",
        pad_token="<|im_end|>",
        chat_template=chat_template,
    )


def write_model(folder, architecture="llama", chat_template=None, labels=None, **settings):
    words = tokenizer(chat_template)
    settings = {"vocab_size": len(words), "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1} | settings
    if labels:
        settings["id2label"] = dict(enumerate(labels))
    config = transformers.AutoConfig.for_model(architecture, **ARCHITECTURES[architecture] | settings)
    torch.manual_seed(0)
    kind = transformers.AutoModelForSequenceClassification if labels else transformers.AutoModelForCausalLM
    model = kind.from_config(config)
    for name, weight in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(weight, std=0.2)
    model.save_pretrained(folder)
    words.save_pretrained(folder)
    return folder


def write_real_shape(folder, size, weights=True):
    config = transformers.LlamaConfig(**REAL_SHAPES[size], bos_token_id=0, eos_token_id=1)
    (
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16) if weights else config
    ).save_pretrained(folder)
    tokenizer(CHATML).save_pretrained(folder)
    return folder


def hardware(dtype=torch.float32, micro_tokens=1024, device="cpu", **settings):
    return Hardware(torch.device(device), dtype, micro_tokens, **settings)


def policy(folder, trainable=False, **settings):
    return lm.load_policy(Pretrained.find(str(folder)), hardware(**settings), trainable)


def scorer(folder, trainable=False, **settings):
    return lm.load_scorer(Pretrained.find(str(folder)), hardware(**settings), trainable)


def sample(model, prompts, replies, tokens, stop=lambda ids: False, **settings):
    """Returns the replies under their prompts, and their log-probabilities."""
    requests = [
        lm.Request(prompt, lm.Key(0, "test", 0, number, reply), tokens, stop, **settings)
        for number, prompt in enumerate(prompts)
        for reply in range(replies)
    ]
    found = lm.sample(model, requests)
    groups = [Group(prompt, tuple(found.replies[n * replies : (n + 1) * replies])) for n, prompt in enumerate(prompts)]
    return groups, found.logp


def stock(folder, kind=transformers.AutoModelForCausalLM):
    return kind.from_pretrained(folder, attn_implementation="eager").eval()


def stock_logp(model, prompt, reply, temperature=1.0):
    logits = model(torch.tensor([[*prompt, *reply]])).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(reply)), list(reply)]


def pairs(count=60):
    """Good replies win."""
    return [
        {"prompt": f"film {n} is", "chosen": f"a good story {n % 3}", "rejected": f"a bad story {n % 5}"}
        for n in range(count)
    ]


def letters(response):
    return sum(character.islower() for character in response)


def online(model, **changes):
    """Options for a trainer that samples."""
    data = [{"prompt": f"film {n} is"} for n in range(30)]
    sizes = {"max_new_tokens": 6, "batch_size": 8, "steps": 4, "learning_rate": 1e-3, "precision": "fp32"}
    return {"model": model, "data": data, "reward": letters} | sizes | changes


def trainer(command, model, **changes):
    """Of any algorithm, on small data."""
    kind = COMMANDS[command]
    given = online(model, group_size=2)
    if "reward" not in kind.model_fields:
        given = {name: value for name, value in given.items() if name in kind.model_fields} | {"data": pairs(30)}
    return algorithms.find(command).trainer_class(kind(**given | changes))


def moments(optimiser):
    """After one step, a tenth of the clipped gradient."""
    return torch.cat([whole(state["exp_avg"]).flatten() for state in optimiser.state_dict()["adam"].values()])


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def read_rows(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]
