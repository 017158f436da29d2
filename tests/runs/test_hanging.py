"""A run whose reward function hangs is not lost."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import pytest

import align
from align.system import watchdog
from tests import tiny
from tests.runs.test_loop import results
from tests.runs.test_survival import forked, pytestmark  # noqa: F401

CODE = """import time
def f(completions, trainer_state):
    time.sleep({seconds} * (trainer_state.global_step == 2))
    return [len(each) * (1 + trainer_state.global_step / trainer_state.max_steps) for each in completions]
"""


def summary():
    file = Path("runs/grpo/summary.json")
    return json.loads(file.read_text()) if file.exists() else {}


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_a_hung_run_resumes_with_the_mended_function(base_model, name, monkeypatch, capsys):
    killed = name == "SIGKILL"
    options = tiny.online(base_model, reward="judge.py:f", checkpoint_minutes=0 if killed else 60)

    def hang():
        monkeypatch.setattr(watchdog, "NOTICE_SECONDS", 1)
        monkeypatch.setattr(watchdog, "GRACE_SECONDS", 1)
        try:
            align.train_grpo(**options)
        except KeyboardInterrupt:
            sys.exit(130)

    Path("judge.py").write_text(CODE.format(seconds=60))
    child = forked(hang)
    while not summary().get("to_mend"):
        assert child.is_alive()
        time.sleep(0.05)
    os.kill(child.pid, getattr(signal, name))
    child.join()
    assert (child.exitcode, summary()["status"]) == ((-9, "running") if killed else (130, "interrupted"))

    Path("judge.py").write_text(CODE.format(seconds=0))
    assert align.train_grpo(**options)["eval"] == align.train_grpo(**options, out="whole")["eval"]
    assert "from step 2" in capsys.readouterr().err
    assert results(Path("runs/grpo")) == results(Path("whole"))
