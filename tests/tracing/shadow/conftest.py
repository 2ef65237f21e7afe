import pytest

from snugfit.compiler import step_compiler


@pytest.fixture
def plans(monkeypatch):
    """Gains each plan that a step makes."""
    made, compile_step = [], step_compiler.compile_step

    def noted(*arguments):
        made.append((compiled := compile_step(*arguments)).plan)
        return compiled

    monkeypatch.setattr(step_compiler, "compile_step", noted)
    return made
