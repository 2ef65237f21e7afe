"""The report, in a real browser."""

import json
import shutil

import pytest
from playwright.sync_api import sync_playwright
from runs import run
from tiny_classifiers import save_encoder, words, write_table

from snugfit import SnugfitError
from snugfit.options.training import TrainOptions
from snugfit.report import figures
from snugfit.training import run_report

HOSTILE = ['<img src=x onerror="window.broken=1">', "</script><script>window.broken=1</script>"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    data = write_table(folder / "<b>words.csv", words(labels=HOSTILE))
    options = {"strategy": "gradual", "quantize": 4, "budget": "8GiB", "steps": 3, "holdout": 0.5}
    model, out = str(save_encoder(folder / "encoder")), folder / "<i>run"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SNUGFIT_CACHE", str(folder / "cache"))
        run(TrainOptions(model=model, data=data, out=out, freeze=("layer.0", "layer.1"), **options))
    return out


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "These tests need Chromium on the PATH. `make test` installs it."
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-gpu"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=quiet)


def opened(browser, path):
    """The page once it is drawn, which it is with no request and no error."""
    page, trouble = browser.new_page(offline=True), []
    page.on("request", lambda request: trouble.append(request.url))
    page.on("pageerror", lambda error: trouble.append(error))
    page.on("console", lambda message: trouble.append(message.text))
    page.goto(path.as_uri())
    page.wait_for_selector("body.drawn")
    assert trouble == [path.as_uri()]
    return page


def drawn(page, name):
    return page.locator(f"#{name}").evaluate("chart => chart.data")


def test_a_run_leaves_a_page_that_shows_its_records_and_keeps_names_as_text(trained, browser):
    page = opened(browser, trained / "report.html")
    metrics = [*map(json.loads, (trained / "metrics.jsonl").read_text().splitlines())]
    charts = page.locator(".chart:has(svg)").evaluate_all("charts => charts.map(c => c.id)")
    assert charts == [
        *("loss", "memory", "rate", "norm", "gradient", "update", "variance", "accuracy"),
        *("time", "peaks", "quantization"),
    ]
    assert drawn(page, "loss")[0]["y"] == [line["loss"] for line in metrics]
    assert {"kept", "paged in", "gradients"} <= {trace["name"] for trace in drawn(page, "memory")}
    assert drawn(page, "norm")[0]["y"] == [line["grad_norm"] for line in metrics]
    assert drawn(page, "rate")[0]["y"] == [line["learning_rate"] for line in metrics]
    assert f"{metrics[0]['loss']:.4f} → " in page.locator(".facts").inner_text()
    label, plot = (
        page.locator(f"#memory {part}").first.bounding_box()
        for part in (".shape-label-text:has-text('budget')", ".nsewdrag")
    )
    for start, size in (("x", "width"), ("y", "height")):
        assert plot[start] <= label[start] < label[start] + label[size] <= plot[start] + plot[size]
    heat, marks = drawn(page, "gradient")
    assert (marks["name"], set(marks["x"])) == ("unfrozen", {1.5})
    assert [figure is None for figure in heat["z"][marks["y"][0]]] == [True, False, False]
    assert page.locator("h1").inner_text() == "<i>run"
    assert sorted(page.locator("#confusions td").all_inner_texts()[:2]) == sorted(HOSTILE)
    assert page.evaluate("window.broken") is None
    page.set_viewport_size({"width": 400, "height": 800})
    page.reload()
    assert page.evaluate("document.documentElement.scrollWidth") <= 400


def test_a_layers_name_is_text_in_a_chart_too(trained, browser, tmp_path):
    folder = shutil.copytree(trained, tmp_path / "run")
    details = run_report.DETAILS.read(folder / "details.json")
    details["layers"][-1] = name = '<a href="x">head</a> &amp;'
    run_report.DETAILS.write(folder / "details.json", details)
    page = opened(browser, run_report.write_report(folder, pytest.fail))
    assert page.locator("#update .ytick").all_text_contents()[-1] == name


def test_the_planned_memory_is_within_the_arena(trained):
    memory = run_report.DETAILS.read(trained / "details.json")["memory"]
    totals = [sum(sizes) for sizes in zip(*memory["arena"].values(), strict=True)]
    number, unit = memory["plan"].split("activations and gradients")[1].split()[:2]
    arena_bytes = int(number) * {"KiB": 2**10, "MiB": 2**20}[unit]
    assert 0.7 * arena_bytes < max(totals) <= arena_bytes
    assert totals[-1] < max(totals) / 2


def test_what_is_damaged_or_missing_is_said_and_the_rest_is_shown(trained, browser, tmp_path):
    folder, said = shutil.copytree(trained, tmp_path / "run"), []
    (folder / "details.json").unlink()
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "loss": "high"}\n{"step')
    page = opened(browser, run_report.write_report(folder, said.append, tmp_path / "page.html"))
    assert [f"Warning: {gap}" for gap in page.locator(".gap").all_inner_texts()] == said
    assert "2 damaged lines" in said[1]
    assert drawn(page, "loss")[0]["x"] == [1, 2, 3]
    with pytest.raises(SnugfitError, match="is not a run's folder"):
        run_report.write_report(tmp_path, said.append)


def test_a_long_run_is_sampled_but_keeps_its_evaluations_and_its_end():
    lines = run_report._Downsampled(10)
    for step in range(1, 1001):
        lines.add({"step": step}, is_notable=step == 333)
    assert [line["step"] for line in lines.lines()] == sorted([*range(1, 1000, 128), 333, 1000])


def test_a_heat_map_has_a_place_for_zero_and_none_for_a_frozen_layer():
    samples = [
        {key: [0, None, 0.1, 10] for key in ("gradient", "update", "variance")} | {"step": 1}
    ]
    (heat,) = figures.heat_map(samples, [], ["a", "b", "c", "d"], "update", "Viridis")["data"]
    assert heat["z"] == [[-1], [-1], [1]]
