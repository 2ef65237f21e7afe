import huggingface_hub

from snugfit.models import sources


def test_a_file_that_the_cache_knows_to_be_absent_is_not_asked_for_again(tmp_path, monkeypatch):
    repository, commit, asked = tmp_path / "models--some--model", "a" * 40, []
    for name in ("refs/main", f"snapshots/{commit}/config.json", f".no_exist/{commit}/absent"):
        (repository / name).parent.mkdir(parents=True)
        (repository / name).write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(sources, "hf_hub_download", lambda _, name, **k: asked.append(name) or name)
    assert sources.file_of(sources.Source("some/model"), "absent", fetch=True) is None
    assert sources.file_of(sources.Source("some/model"), "other", fetch=True)
    assert asked == ["other"]
