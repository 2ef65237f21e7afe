"""Ctrl-C and the output's encoding, on every system."""

import os
import signal
import subprocess
import sys

import pytest

from snugfit.interrupts import uninterrupted

AS_THE_COMMAND = """
import signal, sys
from snugfit.cli import app
from snugfit.interrupts import uninterrupted

def run(arguments):
    exec(arguments[0])

app._run = run
app.main()
"""


def command(code, **variables):
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONIOENCODING"} | variables
    arguments = [sys.executable, "-X", "utf8=0", "-c", AS_THE_COMMAND, code]
    return subprocess.run(arguments, capture_output=True, env=environment)


def test_ctrl_c_waits_for_the_end_of_an_update():
    def update():
        with uninterrupted() as held:
            signal.raise_signal(signal.SIGINT)
            seen.extend(held)

    seen = []
    with pytest.raises(KeyboardInterrupt):
        update()
    assert seen == [signal.SIGINT]


@pytest.mark.parametrize("name", ["SIGTERM", "SIGBREAK" if os.name == "nt" else "SIGHUP"])
def test_the_systems_other_requests_to_stop_wait_too(name):
    finished = command(f"with uninterrupted(): signal.raise_signal(signal.{name}); print('saved')")
    assert finished.stdout.strip() == b"saved"
    assert finished.returncode == 128 + getattr(signal, name)


def test_a_pipe_gets_utf8_whatever_the_locale():
    finished = command(r"print('\u65e5\xe9')", LC_ALL="POSIX", PYTHONCOERCECLOCALE="0")
    assert finished.stdout.decode().strip() == "日é"


def test_a_console_that_lacks_a_letter_gets_a_question_mark():
    code = r"print('\u65e5\xe9'); print('\u65e5', file=sys.stderr)"
    finished = command(code, PYTHONIOENCODING="cp1252")
    assert (finished.stdout.strip(), finished.stderr.split()[-1]) == (b"?\xe9", b"?")
