import errno
import socket

import huggingface_hub
import pytest
from tiny_hub import save_model

import snugfit
from snugfit.models import hub_connection, model_files


def test_a_file_that_the_cache_knows_to_be_absent_is_not_asked_for_again(tmp_path, monkeypatch):
    repository, commit, asked = tmp_path / "models--some--model", "a" * 40, []
    for name in ("refs/main", f"snapshots/{commit}/config.json", f".no_exist/{commit}/absent"):
        (repository / name).parent.mkdir(parents=True)
        (repository / name).write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(hub_connection, "reaches_hub", lambda: True)
    monkeypatch.setattr(
        model_files, "hf_hub_download", lambda _, name, **k: asked.append(name) or name
    )
    assert model_files.file_of(model_files.Source("some/model"), "absent", fetch=True) is None
    assert model_files.file_of(model_files.Source("some/model"), "other", fetch=True)
    assert asked == ["other"]


def test_with_no_connection_a_cached_model_opens_and_nothing_is_retried(tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--some--model", "a" * 40
    save_model(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr("time.sleep", lambda _: pytest.fail("a request was retried"))
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", endpoint)
        with pytest.warns(snugfit.SnugfitWarning, match="cannot be reached"):
            assert snugfit.load("some/model").config.model_type == "llama"
        assert model_files.load_tokenizer(model_files.Source("some/model"))("a")["input_ids"]
        with pytest.raises(snugfit.SnugfitError, match="configuration of other/model"):
            snugfit.load("other/model")


def test_a_full_cache_is_not_blamed_on_the_connection():
    opening = model_files.opening(model_files.Source("some/model"), "weights")
    with pytest.raises(snugfit.SnugfitError, match=r"No space.*HF_HOME"), opening:
        raise OSError(errno.ENOSPC, "No space left on device")
