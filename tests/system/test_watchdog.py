"""A reward function that hangs is named, and can be broken off."""

import asyncio
import os
import re
import signal
import sys
import time
from types import SimpleNamespace

import pytest

from align.errors import RewardInterrupted
from align.runs.signals import stop_requests
from align.system import watchdog
from tests.rewards.test_rewards import scores

LONG = 20  # seconds, so that a test fails where it would otherwise hang


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(watchdog, "NOTICE_SECONDS", 0.2)
    monkeypatch.setattr(watchdog, "GRACE_SECONDS", 0.3)


def sleeps(response):
    time.sleep(0 if response == " good" else LONG)
    return 1


def swallows_the_interrupt(response):
    try:
        return sleeps(response)
    except BaseException:
        return 0


def backtracks(response):
    return response == " good" or bool(re.fullmatch("(a+)+b", "a" * 29))


async def awaits(response):
    return await asyncio.sleep(0 if response == " good" else LONG, 1)


async def blocks_the_loop(response):
    return sleeps(response)


@pytest.mark.skipif(sys.platform == "win32", reason="a signal does not end a blocking call there")
@pytest.mark.parametrize("function", [sleeps, swallows_the_interrupt, backtracks, blocks_the_loop, awaits])
def test_a_hang_is_named_and_a_request_to_stop_breaks_it_off(function, capsys):
    reports = []

    def report_hang(hangs):
        reports.append(hangs)
        if len(reports) == 1:
            os.kill(os.getpid(), signal.SIGTERM)

    place = rf"{function.__name__}, on the reply .* to data, row 2,"
    with (
        watchdog.watching(SimpleNamespace(done=0, steps=1), report_hang),
        stop_requests(),
        pytest.raises(RewardInterrupted, match=f"{place} was broken off"),
    ):
        scores(function)
    assert re.search(f"{place} has not returned", capsys.readouterr().err)
    assert set(reports) == {True}


def test_a_function_that_is_only_slow_is_named_once_and_cleared(capsys):
    reports = []
    with watchdog.watching(SimpleNamespace(done=0, steps=1), reports.append):
        assert scores(lambda response: time.sleep(0.8) or 1) == [1, 1]
    assert reports == [True, False]
    assert capsys.readouterr().err.count("has not returned") == 1


def test_a_second_ctrl_c_in_a_function_still_lets_the_run_be_saved():
    def pressed_twice(response):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)

    with stop_requests(), pytest.raises(RewardInterrupted):
        scores(pressed_twice)
    with pytest.raises(KeyboardInterrupt):  # with no run to save
        scores(pressed_twice)
