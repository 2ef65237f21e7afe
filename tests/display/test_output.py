"""What a terminal and a notebook are shown."""

import io
import os
import sys
import time
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from runs import run, settings_in

from snugfit.display import output, status_line
from snugfit.display.reporter import ConsoleReporter
from snugfit.training.metrics import Metrics

TEXT = "A rather long sentence, with a/path/that-has-hyphens/in_it and then some more words."


class Terminal(io.StringIO):
    def isatty(self):
        return True

    def fileno(self):
        return self.number

    def screen(self):
        lines = []
        for text in self.getvalue().split("\n"):
            lines.append("")
            for part in text.split("\r"):
                lines[-1] = (part + lines[-1][len(part) :]).rstrip()
        return lines


class Cell(io.StringIO):
    __module__ = "ipykernel.iostream"


@pytest.fixture
def attach(monkeypatch, tmp_path):
    """pytest puts its own streams back after a fixture, so the test itself calls this."""

    def to(stream):
        stream.number = file.fileno()
        monkeypatch.setattr(sys, "stdout", stream)
        monkeypatch.setattr(sys, "stderr", stream)
        return stream

    monkeypatch.setattr(os, "get_terminal_size", lambda *_: os.terminal_size((41, 20)))
    monkeypatch.setattr(status_line, "_FRAME_SECONDS", 0.001)
    with (tmp_path / "screen").open("w") as file:
        yield to


def wait_for(stream, text):
    deadline = time.monotonic() + 60
    while text not in stream.getvalue():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def test_a_wait_has_a_spinner_that_leaves_no_trace_and_lines_break_between_words(attach):
    reporter = ConsoleReporter(screen := attach(Terminal()))
    with output.waiting("Starting"):
        reporter.say("Planning...")
        wait_for(screen, "/ Planning"), wait_for(screen, "- Planning")
        reporter.say(f"  {TEXT}")
    *lines, last = screen.screen()
    assert (last, " ".join(lines).split()) == ("", TEXT.split())
    assert all(len(line) <= 40 and line.startswith("  ") for line in lines)


def test_a_notebook_gets_a_bar_and_a_few_lines(attach):
    reporter = ConsoleReporter(cell := attach(Cell()))
    with output.waiting("Starting"):
        for step in range(1, 98):
            reporter.progress(Metrics(step, 1.5, 0.1, 2**30, 1e-3, 10, 1), 100, None)
        wait_for(cell, "step  97/100  loss 1.5000  1 s left |#########")
    assert cell.getvalue().count("\n") == 20


def test_a_log_gets_every_line_as_it_is(capsys):
    with output.waiting("Starting"):
        ConsoleReporter(sys.stdout).say(f"{TEXT * 3}...")
        output.stream_text(["a\x1b", "b"])
    assert capsys.readouterr() == (f"{TEXT * 3}...\na\x1bb\n", "")


@given(st.lists(st.integers(0, len(TEXT))))
def test_streamed_text_breaks_between_words_wherever_its_pieces_end(cuts):
    ends = [0, *sorted(cuts), len(TEXT)]
    text = TEXT.replace("that-has-", "")
    found = "".join(output._in_lines((text[a:b] for a, b in pairwise(ends)), 30))
    assert (found.split(), max(map(len, found.split("\n"))) <= 30) == (text.split(), True)


def test_a_run_says_what_matters_and_keeps_the_compilers_counts_for_verbose(tmp_path):
    settings = settings_in(tmp_path)
    _, said = run(settings(steps=1, budget="min", full=True, freeze=("layers.0",)))
    _, verbose = run(settings(steps=1, out=tmp_path / "other", verbose=True))
    assert "and not model.layers.0." in said
    assert "on disk, read as needed" in said
    assert "Without snugfit, the same step would take about" in said
    assert "It should end in about" in said
    for count in ("operations in place", "shapes up to"):
        assert (count in said, count in verbose) == (False, True)
