import pickle
from pathlib import Path

import pytest

import align
from align.errors import UserError
from align.system.functions import executing_files_once, load_function

COUNTER = """
calls = []

def add():
    calls.append(1)

def count():
    return len(calls)
"""


def test_the_functions_of_one_file_share_its_state_however_its_path_is_written():
    Path("mine.py").write_text(COUNTER)
    with executing_files_once():
        load_function("mine.py:add")()
        with executing_files_once():
            load_function(f"{Path('mine.py').resolve()}:add")()
        assert load_function("./mine.py:count")() == 2


def test_the_next_run_starts_afresh_even_after_a_failure():
    Path("mine.py").write_text(COUNTER)
    with pytest.raises(UserError, match="no function"), executing_files_once():
        load_function("mine.py:add")()
        load_function("mine.py:missing")
    assert load_function("mine.py:count")() == 0
    with executing_files_once():
        assert load_function("mine.py:count")() == 0


def test_a_file_that_has_changed_is_executed_again():
    with executing_files_once():
        for value in (1, 2):
            Path("mine.py").write_text(f"def value(): return {value}")
            assert load_function("mine.py:value")() == value


def test_a_file_that_failed_to_load_is_not_taken_for_loaded():
    Path("mine.py").write_text("def value(): return found\nfound = open('found.txt').close() or 1")
    with executing_files_once():
        with pytest.raises(UserError, match="failed to load"):
            load_function("mine.py:value")
        Path("found.txt").touch()
        assert load_function("mine.py:value")() == 1


def test_two_files_with_one_name_and_the_same_text_stay_apart():
    for folder in ("a", "b"):
        Path(folder).mkdir()
        Path(folder, "mine.py").write_text(COUNTER)
    with executing_files_once():
        load_function("a/mine.py:add")()
        counts = [load_function(f"{folder}/mine.py:count") for folder in ("a", "b")]
    assert [count() for count in counts] == [1, 0]
    assert pickle.loads(pickle.dumps(counts)) == counts  # as a process pool sends a function, by its module's name


def test_a_command_executes_a_file_once_for_its_checks_and_all_its_stages():
    Path("mine.py").write_text("with open('log.txt', 'a') as log: log.write('x')\ndef ones(mask): return mask.float()")
    stage = "{command: agent, algorithm: ppo, env: Bandit, steps: 16, eval_episodes: 1, advantage: 'mine.py:ones'}"
    Path("two.yaml").write_text(f"stages:\n  first: {stage}\n  second: {stage}\n")
    align.run_recipe("two.yaml", out="a")
    assert Path("log.txt").read_text() == "x"
    align.run_recipe("two.yaml", out="b")
    assert Path("log.txt").read_text() == "xx"
