import pytest
import torch
import transformers
from hypothesis import settings

from tests import tiny

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
transformers.utils.logging.disable_progress_bar()
torch.set_num_threads(1)  # tiny models only lose time to threads


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def base_model(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("base"), "gpt2")


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("chat"), "llama", tiny.CHATML)
