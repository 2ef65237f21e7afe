"""Model cards, and `export --push` against a hub of the test's own."""

from pathlib import Path

import pytest
from commands import invoke, workplace  # noqa: F401
from huggingface_hub import ModelCard, constants, hf_api
from mock_hub import TOKEN, Hub
from tiny_jobs import dpo

import snugfit

# The hub's client calls its HTTP library in a way that is deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:Use .content=:DeprecationWarning")


@pytest.fixture
def hub(monkeypatch, tmp_path_factory):
    server, cache = Hub(), tmp_path_factory.mktemp("hub")
    template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    settings = {"ENDPOINT": server.url, "HUGGINGFACE_CO_URL_TEMPLATE": template}
    settings |= {"HF_HUB_OFFLINE": False, "HF_HUB_CACHE": str(cache), "HF_HUB_DISABLE_XET": True}
    for name, value in (settings | {"HF_TOKEN_PATH": str(cache / "token")}).items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(hf_api.api, "endpoint", server.url)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("HF_HUB_OFFLINE", "0")
    yield server
    server.shutdown(), server.server_close()


def trained(model="encoder", **options):
    return snugfit.train(model, Path("words.csv").resolve(), out="run", steps=2, **options)


def test_an_adapter_goes_up_private_with_its_card_and_is_used_by_its_name(hub, tmp_path):
    hub.add("them/encoder", Path("encoder"))
    run = trained("them/encoder")
    assert "which is private" in invoke("export", "run", "--push", "mine")
    assert hub.private == {"them/encoder": False, "me/mine": True}
    files = hub.repos["me/mine"]
    assert not [name for name in files if str(tmp_path).encode() in files[name]]
    card = ModelCard(files["README.md"].decode())
    assert (card.data.base_model, card.data.pipeline_tag) == ("them/encoder", "text-classification")
    before, after = (figures["loss"] for figures in (run.start, run.metrics))
    assert f"| loss | {before:.4f} | {after:.4f} |" in card.text
    assert "snugfit.load('me/mine')" in card.text
    assert "words" not in card.text
    assert snugfit.predict("me/mine", "aaa") == snugfit.predict(run, "aaa")


def test_no_path_goes_up_with_a_model_that_was_trained_on_local_files(hub, tmp_path):
    snugfit.train(*map(Path.resolve, map(Path, dpo())), out="run", steps=1)
    with pytest.raises(snugfit.SnugfitError, match=r"only on this machine.*--format merged"):
        snugfit.export("run", push="me/mine")
    assert snugfit.export("run", push="me/mine", format="merged", public=True).url.endswith("mine")
    assert hub.private == {"me/mine": False}
    for name, content in (hub.repos["me/mine"] | {"": Path("run/README.md").read_bytes()}).items():
        assert tmp_path.name.encode() not in content, name


def test_what_would_go_wrong_is_refused_before_the_export_and_a_failure_loses_nothing(
    hub, monkeypatch
):
    trained(full=True)
    hub.add("me/open", Path("encoder")), hub.add("me/closed", Path("encoder"), private=True)
    for options, message in [
        ({"push": "me/open"}, "is public, so anyone could see .* Add --public"),
        ({"push": "me/closed", "public": True}, "is private, and holds what was pushed before"),
        ({"push": "a/b/c"}, "takes a repository, such as"),
        ({"public": True}, "--public is for a repository"),
    ]:
        with pytest.raises(snugfit.SnugfitError, match=message):
            snugfit.export("run", out="whole", **options)
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    with pytest.raises(snugfit.SnugfitError, match="Run `hf auth login` with a token that may"):
        snugfit.export("run", push="me/new")
    monkeypatch.delenv("HF_TOKEN")
    with pytest.raises(snugfit.SnugfitError, match="--push needs a token"):
        snugfit.export("run", push="me/new")
    assert (Path("whole").exists(), len(hub.repos)) == (False, 2)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    hub.is_broken = True
    with pytest.raises(
        snugfit.SnugfitError, match=r"quota is used up. The export is whole in whole"
    ):
        snugfit.export("run", out="whole", push="me/new")
    assert "damaged" not in invoke("verify", "whole")


def test_a_push_neither_hides_behind_another_model_nor_replaces_an_edited_card(hub):
    hub.add("them/encoder", Path("encoder"))
    snugfit.export(trained("them/encoder"), push="me/mine")
    (files := hub.repos["me/mine"])["README.md"] += b"Mine."
    before = dict(files)
    with pytest.raises(snugfit.SnugfitError, match="another form, with 'adapter_config"):
        snugfit.export("run", push="me/mine", format="merged")
    snugfit.export("run", push="me/mine")
    assert files == before


def test_a_card_follows_its_run_until_it_is_edited():
    trained()
    snugfit.train("encoder", "words.csv", out="run", steps=3)
    text = (card := Path("run/README.md")).read_text()
    assert "After step 3" in text
    card.write_text(edited := text.replace("# run", "# My model"))
    snugfit.train("encoder", "words.csv", out="run", steps=4)
    assert card.read_text() == edited
    assert "damaged" not in invoke("verify", "run")
    assert (snugfit.export("run", out="copy").out / "README.md").read_text() == edited
