import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from align.cli import main
from align.options import COMMANDS
from tests import tiny


@pytest.fixture
def files(base_model):
    tiny.write_rows(Path("pairs.jsonl"), tiny.pairs(20))
    tiny.write_rows(Path("long.jsonl"), [{"prompt": "short"}, {"prompt": "x " * 300}])
    Path("broken.jsonl").write_text(
        Path("pairs.jsonl").read_text() + '{"prompt": "a", "chosen"\n{"prompt": "a", "chosen": "b"}\n'
    )
    Path("judge.py").write_text("def length(response):\n    return len(response)\n")
    return lambda line: main([str(base_model) if word == "MODEL" else word for word in line.split()])


def test_a_file_that_a_users_function_leaves_open_is_written_by_the_exit(files):
    Path("noting.py").write_text("notes = open('notes.txt', 'w')\ndef note(response):\n    return notes.write('x')\n")
    command = [sys.executable, "-m", "align", "score", "--reward", "noting.py:note", "--data", "pairs.jsonl"]
    subprocess.run(command, check=True, capture_output=True)
    assert Path("notes.txt").read_text() == "x" * 40


def test_from_prompts_to_a_better_model(files, capsys):
    for line in [
        "pairs --model MODEL --data pairs.jsonl --reward judge.py:length --max-new-tokens 4 "
        "--group-size 3 --to made.jsonl",
        "reward --model MODEL --data made.jsonl --steps 2",
        "ppo --model MODEL --data made.jsonl --reward runs/reward --steps 2 --max-new-tokens 4",
        "sample --model runs/ppo --data pairs.jsonl --max-new-tokens 4 --group-size 2 --to replies.jsonl",
    ]:
        assert files(line) == 0
    printed = capsys.readouterr().out
    assert "held-out pairs" in printed
    assert "win rate" in printed
    made = tiny.read_rows(Path("made.jsonl"))
    assert len(made) > 20
    assert all(row["chosen_score"] == len(row["chosen"]) > len(row["rejected"]) for row in made)
    assert files("score --reward judge.py:length --data replies.jsonl") == 0
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [row["prompt"] for row in rows] == [row["prompt"] for row in tiny.pairs(20) for _ in range(2)]
    assert all(row["score"] == len(row["response"]) for row in rows)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("rewrad", "Did you mean reward?"),
        ("reward --model MODEL", "--data is required"),
        ("reward --model MODEL --data pair.jsonl", "pair.jsonl: no such file or folder. Did you mean pairs.jsonl?"),
        ("reward --model ./nowhere --data pairs.jsonl", "./nowhere: no such folder"),
        ("reward --model . --data pairs.jsonl", "it has no config.json"),
        ("reward --model MODEL --data broken.jsonl", "broken.jsonl, row 21: it is not valid JSON"),
        ("reward --model MODEL --data broken.jsonl", "broken.jsonl, row 22: it has no rejected"),
        ("reward --model MODEL --data long.jsonl", "holds prompts, but preferences are needed"),
        ("reward --model MODEL --data pairs.jsonl --step 3", "Did you mean --steps?"),
        (
            "reward --model MODEL --data pairs.jsonl --steps 0",
            "--steps '0': Input should be greater than or equal to 1",
        ),
        ("reward --model MODEL --data pairs.jsonl --learning-rate nan", "finite"),
        ("reward --model MODEL --data pairs.jsonl --max-length 999", "context of 256 tokens"),
        ("reward --model MODEL --data pairs.jsonl --max-length 2", "no row left to use"),
        ("reward --model MODEL --data pairs.jsonl --device tpu", "This machine has: cpu"),
        ("reward --model MODEL --data pairs.jsonl --out judge.py", "is a file"),
        ("reward --model MODEL --data pairs.jsonl --out judge.py/run", "cannot be written"),
        ("reward --model MODEL --data pairs.jsonl --out .", "not an align run"),
        ("reward --recipe none.yaml", "none.yaml: No such file"),
        (
            "ppo --model MODEL --data long.jsonl --reward judge.py:length --max-new-tokens 8",
            "long.jsonl, row 2: its prompt",
        ),
        ("ppo --model MODEL --data pairs.jsonl --reward judge.py:length", "leaves no room for a prompt"),
        ("ppo --model MODEL --data pairs.jsonl --reward MODEL --max-new-tokens 8", "not a reward model"),
        ("sample --model MODEL --data pairs.jsonl --to long.jsonl", "--to long.jsonl exists"),
        ("score --reward judge.py:length --data long.jsonl", "no replies"),
        ("agent", "Name an algorithm"),
        ("agent dqm --env CartPole-v1", "Did you mean dqn?"),
        ("agent ppo --env CartPol-v1", "CartPole"),
        ("agent ppo --env CartPole-v1 --double", "align agent ppo has no option --double"),
        ("agent ppo --env GridWorld --env-options size=1", "size must be"),
        ("agent ppo --env GridWorld --loss judge.py:length", "asks for response"),
        ("agent dqn --env Pendulum-v1", "These can: reinforce, actor-critic, a2c, trpo, ppo, ddpg, td3, sac."),
        ("agent sac --env CartPole-v1", "These can: bandit, q-learning, dqn,"),
        ("agent q-learning --env CartPole-v1", "Try dqn"),
        ("agent bandit --env CartPole-v1", "A bandit has one state"),
        ("eval --model ./nowhere", "nowhere: no such folder"),
        ("eval --model MODEL --data pairs.jsonl", "--reference"),
        ("report .", "not a run folder"),
        ("agent bandit --env Bandit --track comet", "'tensorboard'"),
        ("check --waive clippin", "'clipping'"),
    ],
)
def test_a_mistake_gets_one_message_and_changes_nothing(files, capsys, line, message):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert files(line) == 2
    assert message in capsys.readouterr().err
    assert {path: path.is_file() and path.read_bytes() for path in Path().iterdir()} == before


def test_the_command_line_overrides_the_recipe(files):
    Path("r.yaml").write_text("algorithm: bandit\nenv: Bandit\nsteps: 7\nepsilon: 1e-1\nseed: 3\n")
    assert files("agent --recipe r.yaml --steps 5") == 0
    options = json.loads(Path("runs/agent/summary.json").read_text())["options"]
    assert (options["steps"], options["epsilon"], options["seed"]) == (5, 0.1, 3)


@pytest.mark.parametrize("words", [[], ["agent", "sac"], *([command] for command in COMMANDS)])
def test_help(words, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([*words, "--help"])
    assert capsys.readouterr().out.startswith("usage: align")


def test_a_look_at_data_needs_no_torch_and_its_text_cannot_drive_the_terminal():
    tiny.write_rows(Path("p.jsonl"), [{"prompt": "\x1b[2J[bold]hi"}])
    code = "import sys, align.cli; align.cli.main(['data', 'p.jsonl']); print('torch' in sys.modules)"
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert printed.endswith("\\x1b[2J[bold]hi\nFalse\n")


def test_help_survives_a_pipe_that_has_no_greek():
    done = subprocess.run(
        [sys.executable, "-m", "align", "ppo", "--help"],
        capture_output=True,
        env=os.environ | {"PYTHONIOENCODING": "cp1252"},
    )
    assert (done.returncode, done.stderr) == (0, b"")
