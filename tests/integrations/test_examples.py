"""Each example logs the losses that it logs with its lines of snugfit taken out."""

import json
import re
import sys
from pathlib import Path

import pytest
import torch
from outside import run_measured
from tiny_classifiers import save_encoder, words, write_table
from tiny_hub import byte_tokenizer, save_model, sums, tiny_decoder, write_rows

EXAMPLES = Path(__file__).parents[2] / "examples"


def losses_of(script, capsys):
    exec(compile(script, "example", "exec"), {"__name__": "example"})
    found = re.findall(r"\{'loss': ('?[\d.]+'?)", capsys.readouterr().out)
    return [json.loads(number.strip("'")) for number in found]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["trainer", "sft_trainer", "lightning_trainer"])
def test_an_example_has_the_losses_of_the_unchanged_script(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    given = []
    if name == "trainer":
        given = [save_encoder(Path("model")), write_table(Path("rows.csv"), words())]
        byte_tokenizer(None, pad="</s>").save_pretrained("model")
    elif name == "sft_trainer":
        rows = [{"text": text * 3} for text, _ in words()]
        given = [save_model(Path("model"), tiny_decoder()), write_rows(Path("rows.jsonl"), rows)]
    monkeypatch.setattr(sys, "argv", [name, *map(str, given)])
    # The process holds what other tests have left in it.
    script = (EXAMPLES / f"{name}.py").read_text().replace("1.25GiB", "64GiB")
    unchanged, count = re.subn(r"(?m)^(import snugfit|snugfit\..*)$", "", script)
    unchanged = unchanged.replace("snugfit.load(name)", "name")
    expected = losses_of(unchanged, capsys)
    assert (count, len(expected)) == (2, 8)
    assert losses_of(script, capsys) == pytest.approx(expected, rel=1e-3)


@pytest.mark.slow
def test_grpo_generates_and_trains_within_the_budget(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = save_model(Path("model"), tiny_decoder(intermediate_size=20_000))
    # A build of PyTorch for CUDA takes that much more to import.
    budget_bytes = (800 + 400 * bool(torch.version.cuda)) * 2**20
    script = (EXAMPLES / "grpo_trainer.py").read_text().replace('"1.25GiB"', str(budget_bytes))
    Path("example.py").write_text(script)
    finished = run_measured("example.py", model, write_rows(Path("sums.jsonl"), sums()))
    assert finished.returncode == 0, finished.stderr
    assert finished.stdout.count("'reward':") == 4
    assert finished.peak_bytes <= budget_bytes
