"""Progress in a terminal, a log and a notebook, and silence by default."""

from types import SimpleNamespace

import pandas as pd
import pytest
from jupyter_client.manager import run_kernel

import interp
from interp.core import progress


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: now[0]))
    return now


def count_sheep(clock):
    for _ in progress.each("counting [sheep]", range(4)):
        clock[0] += 100


def test_a_script_is_silent_by_default(clock, capsys):
    count_sheep(clock)
    with interp.progress_bars(), interp.progress_bars(show=False):
        count_sheep(clock)
    assert capsys.readouterr() == ("", "")


def test_a_terminal_gets_a_bar_and_the_time_left(clock, monkeypatch, capsys):
    for name, value in {"TTY_COMPATIBLE": "1", "TTY_INTERACTIVE": "1", "TERM": "xterm"}.items():
        monkeypatch.setenv(name, value)
    with interp.progress_bars(), progress.task("counting [sheep]", 4) as advance:
        clock[0] += 100
        advance(1)
        with progress.task("one sheep", 1):  # opening a bar redraws them all
            shown = capsys.readouterr().err
    assert all(part in shown for part in ("counting [sheep]", "\N{BOX DRAWINGS HEAVY HORIZONTAL}", "about 5 min left"))


def test_a_log_is_told_the_time_left(model, clock, capsys):
    def slow(model, settings):
        for seconds in (30, 90, 60):
            clock[0] += seconds
            interp.advance_study(0.25)
        return interp.Result("slow", pd.DataFrame({"layer": [0]}))

    with interp.progress_bars():
        interp.run_study(slow, model)
    assert capsys.readouterr().err.splitlines() == ["slow 50% about 2 min left", "slow 75% about 60 s left"]
    with pytest.raises(interp.InputError, match="between 0 and 1"):
        interp.advance_study(25)


CELL = """
import time
import interp
from interp.core import progress

def work(seconds):
    for _ in progress.each("counting <sheep>", range(4)):
        with progress.task("one sheep", 1):
            time.sleep(seconds / 4)
"""


def test_a_long_call_shows_a_bar_in_a_real_kernel_and_clears_it():
    with run_kernel() as kernel:

        def outputs(code):
            messages = []
            assert (
                kernel.execute_interactive(code, output_hook=messages.append, timeout=60)["content"]["status"] == "ok"
            )
            return [
                (one["msg_type"], one["content"]["data"]["text/html"]) for one in messages if "data" in one["content"]
            ]

        assert outputs(CELL + "work(0)") == []
        first, *_, last = shown = outputs("work(2.4)")
        assert first[0] == "display_data" and "left" in first[1] and "counting &lt;sheep&gt;" in first[1]
        assert last == ("update_display_data", "") and [kind for kind, _ in shown].count("display_data") == 1
        assert outputs("with interp.progress_bars(show=False): work(1.5)") == []
