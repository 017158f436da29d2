"""The short cuts in rendering and tokenising change nothing."""

import pytest
import tokenizers
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from align.data.rendering.chat_template import ChatTemplate
from align.data.rendering.tokenising import _KNOWN_SPLITS, MANY_TEXTS, CachedTokenizer
from tests import tiny

PIECES = [
    " ",
    "  ",
    "\n",
    "\r\n",
    "\t",
    "\x1c",
    "\x85",
    "\xa0",
    "　",
    "the",
    "'s",
    "'",
    ".",
    "!",
    "12",
    "é",
    "e\u0301",
    "\u0301",
    "語",
    "😀",
]
TEXTS = st.lists(st.sampled_from([*PIECES, "<|im_end|>", "<|endoftext|>"]) | st.text(max_size=3), max_size=25).map(
    "".join
)


def with_split(pattern):
    """As Qwen's and Llama 3's are built, with merges across every kind of boundary that their patterns allow."""
    steps = tokenizers.pre_tokenizers
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    core.normalizer = tokenizers.normalizers.NFC()
    core.pre_tokenizer = steps.Sequence(
        [steps.Split(tokenizers.Regex(pattern), "isolated"), steps.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    trainer = tokenizers.trainers.BpeTrainer(initial_alphabet=steps.ByteLevel.alphabet(), show_progress=False)
    core.train_from_iterator([a + b + c for a in PIECES for b in PIECES for c in PIECES], trainer)
    core.add_special_tokens([tokenizers.AddedToken("<|im_end|>", lstrip=True)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core)


@pytest.fixture(scope="module", params=["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", 0, 1])
def tokenising(request):
    name = request.param
    real = isinstance(name, str)
    made = CachedTokenizer(
        transformers.AutoTokenizer.from_pretrained(name) if real else with_split(_KNOWN_SPLITS[name]["Regex"])
    )
    made(["a"] * MANY_TEXTS)
    assert made.splits_at_spaces
    return made


@settings(max_examples=150)
@given(texts=st.lists(TEXTS, min_size=1, max_size=5))
def test_word_by_word_gives_the_tokenizers_own_ids(tokenising, texts):
    assert list(map(list, tokenising(texts))) == tokenising.tokenizer(texts, add_special_tokens=False)["input_ids"]


def test_tokenizers_that_might_differ_take_whole_texts():
    assert not CachedTokenizer(with_split(r"\S+ \S+|\s+")).splits_at_spaces
    for token in ("the film", tokenizers.AddedToken("<x>", rstrip=True)):
        (tokenizer := tiny.tokenizer()).add_tokens([token])
        assert not CachedTokenizer(tokenizer).splits_at_spaces
    bert = transformers.AutoTokenizer.from_pretrained("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    assert not CachedTokenizer(bert).splits_at_spaces


@given(texts=st.lists(TEXTS, min_size=2, max_size=5))
def test_later_renderings_equal_the_first_which_is_transformers_own(texts):
    source = (
        tiny.CHATML
        + "{% for m in messages %}{{ loop.index }}{{ loop.last }}{{ m.content | trim }}{% endfor %}{{ mood }}"
    )
    template = ChatTemplate(tiny.tokenizer(), source, {"mood": "calm"})
    turns = [{"role": "user", "content": text} for text in texts]
    assert template(turns, None, False, False) == template(turns, None, False, False)


def test_the_sandbox_still_holds():
    source = "{% for m in messages %}{{ loop.__class__ }}{{ loop._iterator }}{% endfor %}"
    template = ChatTemplate(tiny.tokenizer(), source, {})
    assert [template([{"role": "user", "content": "a"}], None, True, False) for _ in range(2)] == ["", ""]
