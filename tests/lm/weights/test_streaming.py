"""Weights are loaded and saved a tensor or a file at a time."""

import gc
import json
import sys
import weakref
from pathlib import Path

import psutil
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from align import lm
from align.lm.weights import materialising, weight_files
from align.stored.pretrained import Pretrained
from align.system.allocator import MappedFiles
from tests import architectures, every_role, tiny

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def stored_in(dtype, family="llama"):
    start = architectures.write(Path("start"), family)
    file = start / "model.safetensors"
    save_file({name: weight.to(dtype, copy=True) for name, weight in load_file(file).items()}, file, {"format": "pt"})
    return start  # its config still says fp32


@pytest.mark.parametrize("family", ["llama", "gpt_oss", "deepseek_v3"])
@pytest.mark.parametrize("stored", DTYPES)
def test_a_model_is_what_transformers_loads_whatever_it_is_stored_in(family, stored):
    start = stored_in(stored, family)
    for dtype in DTYPES:
        expected = transformers.AutoModelForCausalLM.from_pretrained(start, dtype=dtype).state_dict()
        torch.testing.assert_close(tiny.policy(start, dtype=dtype).backbone.state_dict(), expected, atol=0, rtol=0)


@pytest.mark.skipif(sys.platform != "linux", reason="only there are the pages let go")
def test_a_files_pages_are_let_go_and_nothing_else_is_touched():
    def resident():
        return sum(each.rss for each in psutil.Process().memory_maps() if each.path.endswith("weights.safetensors"))

    save_file({"weight": torch.ones(2**22)}, "weights.safetensors")
    mapped, own = load_file("weights.safetensors")["weight"], torch.ones(2**22)
    assert mapped.sum() == 2**22 and resident() >= 2**24
    for tensor in (mapped, own):
        MappedFiles().release(tensor)
    assert resident() < 2**21
    assert mapped.sum() == own.sum() == 2**22


def test_a_model_that_is_done_with_goes_before_the_next_is_loaded(chat_model, monkeypatch):
    monkeypatch.setattr("align.lm.weights.loading.WORTH_A_COLLECTION", 0)
    gc.disable()
    try:
        trainer = tiny.trainer("sft", chat_model, lora_rank=2, precision="bf16")
        earlier = weakref.ref(trainer.policy.trunk.layers()[0].mlp.up_proj.base_layer.weight)
        del trainer
        tiny.policy(chat_model)
    finally:
        gc.enable()
    assert earlier() is None


def test_a_model_to_be_sharded_runs_from_its_files_until_a_layer_is_taken():
    start = stored_in(torch.bfloat16)
    policy = lm.load_policy(Pretrained.find(str(start)), tiny.hardware(shard=True), trainable=True)
    first, second, *_ = policy.trunk.layers()
    assert torch.equal(every_role.ours(policy), every_role.ours(tiny.policy(start)))
    materialising.materialise_layer(first)
    assert [layer.mlp.up_proj.weight.dtype for layer in (first, second)] == [torch.float32, torch.bfloat16]


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "lfm2", "gemma3"])
@pytest.mark.parametrize(("command", "rank"), [("sft", None), ("sft", 2), ("reward", 2)])
def test_a_large_model_is_saved_a_file_at_a_time(family, command, rank, monkeypatch):
    start = architectures.write(Path("start"), family)
    trainer = every_role.train(command, start, Path("run"), lora_rank=rank)
    monkeypatch.setattr(weight_files, "FILE_BYTES", 2**12)
    trainer.export(Path("large"))
    weight_map = json.loads(Path("large/model.safetensors.index.json").read_text())["weight_map"]
    assert len(set(weight_map.values())) > 2
    found = {name: load_file(Path("large", file))[name] for name, file in weight_map.items()}
    torch.testing.assert_close(found, load_file("run/model/model.safetensors"), atol=0, rtol=0)
    load = tiny.policy if command == "sft" else tiny.scorer
    every_role.same(every_role.ours(load("large")), every_role.ours(trainer.optimiser.model), "the saved model")


@pytest.mark.parametrize("stored", DTYPES)
def test_adapters_are_merged_into_the_stored_weights_and_not_into_rounded_ones(stored):
    start = stored_in(stored)
    expected = transformers.AutoModelForCausalLM.from_pretrained(start, dtype=torch.float32)
    for model, run in ((start, Path("first")), ("first", Path("second"))):
        every_role.train("sft", model, run, lora_rank=2, precision="bf16")
        expected = every_role.with_adapter(expected, run).merge_and_unload()
        torch.testing.assert_close(tiny.stock(run / "model").state_dict(), expected.state_dict(), atol=1e-6, rtol=0)
