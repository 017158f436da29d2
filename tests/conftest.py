import os

import pytest
import torch
import transformers
from hypothesis import settings

from align.system import optional
from tests import tiny

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
transformers.utils.logging.disable_progress_bar()
optional.bitsandbytes()  # before stock peft does, with which it would fetch a kernel from the hub
torch.set_num_threads(1)  # tiny models only lose time to threads

# These must hold on whatever device `auto` takes. The rest compare with tensors on the CPU, fork, or need two GPUs.
ON_A_GPU = {
    f"test_{name}.py" for name in ("agreement", "devices", "loop", "kinds", "exact", "groups", "offline", "eval")
}


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run the tests that suit a GPU, on it")


def pytest_configure(config):
    if not config.getoption("--gpu"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif not torch.cuda.is_available():
        raise pytest.UsageError("--gpu needs a CUDA GPU.")


def pytest_ignore_collect(collection_path, config):
    return (
        config.getoption("--gpu") and collection_path.match("test_*.py") and collection_path.name not in ON_A_GPU
    ) or None


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def live(monkeypatch):
    """Runs are reviewed after every step."""
    monkeypatch.setattr("align.runs.loop.REVIEW_SECONDS", 0)
    monkeypatch.setattr("align.runs.loop.REVIEW_COST", 0)


@pytest.fixture(scope="session")
def base_model(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("base"), "gpt2")


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("chat"), "llama", tiny.CHATML)
