"""The manual's examples run, its commands have the flags that it gives, and its links lead on."""

import re
import shlex
import tempfile
from pathlib import Path

import openpyxl
import option_reference
import pytest
import typer
from commands import invoke, workplace  # noqa: F401
from launching import torchrun
from tiny_classifiers import save_encoder, save_resnet, words, write_images, write_table
from tiny_hub import save_model, sums

from snugfit.cli.app import app
from snugfit.options.spellings import SYNONYMS, advice_on, key_of

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]


def blocks(page, language):
    return re.findall(
        rf"```{language}\n(.*?)```", (ROOT / "docs/reference" / page).read_text(), re.S
    )


def roomy(page, language):
    """This process holds all that other tests have left."""
    return re.sub(r"\b[12]GiB", "8GiB", "\n".join(blocks(page, language)))


def commands_in(block):
    lines = re.findall(r"^(?:.* -m )?snugfit +(\w.*)", block.replace("\\\n", ""), re.M)
    return [shlex.split(line, comments=True) for line in lines]


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_the_recipes(capsys):
    page = ROOT / "docs/recipes.md"
    for size in (135, 360):
        save_model(Path(f"HuggingFaceTB/SmolLM2-{size}M-Instruct"))
    save_encoder(Path("sentence-transformers/all-MiniLM-L6-v2"))
    save_resnet(Path("microsoft/resnet-50")), write_images(Path("photos"))
    Path("chats.jsonl").write_text(
        "".join(blocks(page, "json")[0].replace("12", n) for n in "1234")
    )
    Path("job.yaml").write_text(roomy(page, "yaml"))
    write_table(Path("questions.csv"), [("question", "answer"), *map(dict.values, sums(3))])
    workbook = openpyxl.Workbook()
    for row in [("Customer message", "Queue"), *words(4)[1:]]:
        workbook.active.append([*row, "other"])
    workbook.save("tickets.xlsx")
    said = "".join(invoke(*command) for command in commands_in(roomy(page, "sh")))
    assert (said.count("Saved the adapter"), said.count("Wrote the model")) == (5, 1)
    exec(roomy(page, "python"), {})
    assert "'role': 'assistant'" in capsys.readouterr().out


def test_the_example_of_checkpoints_runs(tmp_path, monkeypatch):
    (folder := tmp_path / "saved").mkdir()
    monkeypatch.setattr(tempfile, "mkdtemp", lambda: folder)
    exec("\n".join(blocks("checkpoints.md", "python")), {})
    assert (folder / "step-000006").is_dir()


def test_the_example_of_workers_runs():
    Path("example.py").write_text(*blocks("workers.md", "python"))
    finished = torchrun(2, "example.py")
    assert Path("checkpoints/step-000004").is_dir(), finished.stderr


@pytest.mark.parametrize(
    ("page", "printed"),
    [("library", "Plan: peak"), ("quantization", "1 tensor by GPTQ"), ("transfer", "froze")],
)
def test_the_examples_in_a_page_run(capsys, page, printed):
    exec(roomy(f"{page}.md", "python"), {})
    assert printed in capsys.readouterr().out


def test_every_command_that_is_shown_has_its_flags():
    commands = typer.main.get_command(app).commands
    shown = [
        c for page in PAGES for block in blocks(page, "(?:sh|console)") for c in commands_in(block)
    ]
    assert len(shown) > 15
    for name, *arguments in shown:
        flags = {flag for p in commands[name].params for flag in (*p.opts, *p.secondary_opts)}
        assert {word for word in arguments if word.startswith("--")} <= flags


def test_the_page_of_options_is_up_to_date():
    assert option_reference.PAGE.read_text(encoding="utf-8") == option_reference.page()


def test_trls_options_are_understood_as_their_page_says():
    tables = (ROOT / "docs/from-trl.md").read_text().split("| In TRL or Unsloth |")
    for theirs, ours in re.findall(r"^\| (.*) \| (.*) \|$", tables[1], re.M):
        meant = [SYNONYMS[name] for name in re.findall(r"`(\w+)`", theirs)]
        listed = re.findall(r"[\w-]+", ours)[: len(meant)]
        assert meant == [key_of(name.lower()) for name in listed]
    for theirs in re.findall(r"^\| (`.*?) \|", tables[2], re.M):
        assert all(map(advice_on, re.findall(r"`(\w+)`", theirs))), theirs


def test_every_link_leads_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), (page, target)
            if anchor:
                titles = re.findall(r"^#+ (.*)", path.read_text().lower(), re.M)
                anchors = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                assert anchor in anchors, (page, target)
