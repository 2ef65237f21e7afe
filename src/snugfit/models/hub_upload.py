"""Uploads an exported result to the Hugging Face Hub. It is private unless asked otherwise."""

import re
import tempfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path, PurePath

from huggingface_hub import CommitOperationAdd, HfApi, constants, get_token

from snugfit.errors import SnugfitError, UsageError
from snugfit.models import manifests
from snugfit.paths import CARD_NAME, MANIFEST_NAME
from snugfit.sizes import some

_OF_A_MODEL = re.compile(
    r"(adapter_|generation_)?config\.json|(adapter_|pytorch_)?model[^/]*\.(safetensors|bin)[^/]*"
)


@contextmanager
def _asking_the_hub(repo: str, outcome: str = "") -> Iterator[None]:
    try:
        yield
    except SnugfitError:
        raise
    # The error's type depends on which HTTP library this release of the client uses.
    except Exception as outer:
        # That of one file's upload says only which file it was.
        error = outer.__cause__ if isinstance(outer, RuntimeError) and outer.__cause__ else outer
        status = getattr(getattr(error, "response", None), "status_code", None)
        reason = " ".join(str(getattr(error, "server_message", None) or error).split())[:300]
        advice = "Check the connection, and try again"
        if status in (401, 403):
            advice = "Run `hf auth login` with a token that may write there"
        raise UsageError(
            f"Cannot push to {repo}: {reason.rstrip('.')}. {outcome}{advice}."
        ) from None


def checked_repo(repo: str, is_public: bool) -> str:
    """The repository's whole name. This changes nothing, so it can come before the work."""
    if get_token() is None:
        raise UsageError("--push needs a token for the hub. Run `hf auth login`, or set HF_TOKEN.")
    with _asking_the_hub(repo):
        api = HfApi()
        user = api.whoami()["name"]
        repo = repo if "/" in repo else f"{user}/{repo}"
        if api.repo_exists(repo):
            _require_visibility(api, repo, is_public)
    return repo


def _require_visibility(api: HfApi, repo: str, is_public: bool) -> None:
    is_private = bool(api.model_info(repo).private)
    if not (is_private or is_public):
        raise UsageError(
            f"{repo} is public, so anyone could see what is pushed there. Add --public, or name "
            "another repository."
        )
    if is_private and is_public:
        raise UsageError(
            f"{repo} is private, and holds what was pushed before. Leave out --public, or make it "
            "public in its settings on the hub."
        )


def upload(
    folder: Path, repo: str, is_public: bool, is_lean: bool, outcome: str, left_out: Collection[str]
) -> str:
    """Adds the folder's files in one commit, and returns the repository's address.

    If it `is_lean`, files are streamed through Git LFS, since Xet's buffers have no known bound.
    `outcome` says what the user still has if this fails.
    """
    was_disabled = constants.HF_HUB_DISABLE_XET
    constants.HF_HUB_DISABLE_XET = was_disabled or is_lean
    try:
        with _asking_the_hub(repo, outcome):
            api = HfApi()
            address = api.create_repo(repo, private=not is_public, exist_ok=True)
            _require_visibility(api, repo, is_public)
            additions, held = [*_additions(folder, left_out)], api.model_info(repo).siblings or []
            _require_no_other_model(repo, [file.rfilename for file in held], additions, outcome)
            api.create_commit(repo, additions, commit_message="Upload with snugfit", num_threads=1)
    finally:
        constants.HF_HUB_DISABLE_XET = was_disabled
    return str(address)


def _require_no_other_model(
    repo: str, held: Sequence[str], additions: Sequence[CommitOperationAdd], outcome: str
) -> None:
    """What a push leaves of a model in another form would be opened in place of the new one."""
    names = {addition.path_in_repo for addition in additions}
    stale = [name for name in held if _OF_A_MODEL.fullmatch(name) and name not in names]
    if stale and any(map(_OF_A_MODEL.fullmatch, names)):
        raise UsageError(
            f"{repo} holds a model in another form, with {some(stale)}, which would be opened in "
            f"place of this one. {outcome}Name another repository, or delete those files there."
        )


def card_in(repo: str) -> str | None:
    """The model card that the repository has, if any."""
    with _asking_the_hub(repo), tempfile.TemporaryDirectory() as folder:
        if not HfApi().file_exists(repo, CARD_NAME):
            return None
        path = HfApi().hf_hub_download(repo, CARD_NAME, cache_dir=folder)
        return Path(path).read_text(encoding="utf-8", errors="replace")


def _additions(folder: Path, left_out: Collection[str]) -> Iterator[CommitOperationAdd]:
    for path in sorted(filter(Path.is_file, folder.rglob("*"))):
        name = path.relative_to(folder).as_posix()
        if name not in left_out:
            contents = _public_manifest(folder) if name == MANIFEST_NAME else path
            yield CommitOperationAdd(name, contents)


def _public_manifest(folder: Path) -> bytes:
    """A run on preferences names the model that it was compared with, perhaps by a path."""
    manifest = manifests.read_manifest(folder)
    assert manifest is not None
    if (other := manifest.usage.get("reference")) and PurePath(other["name"]).is_absolute():
        other = other | {"name": PurePath(other["name"]).name}
        manifest = replace(manifest, usage={**manifest.usage, "reference": other})
    if manifest.base and manifest.base.origin and PurePath(manifest.base.origin.name).is_absolute():
        manifest = replace(manifest, base=replace(manifest.base, origin=None))
    with tempfile.TemporaryDirectory() as staging:
        manifests.FORMAT.write(path := Path(staging, MANIFEST_NAME), manifest.record(), indent=1)
        return path.read_bytes()
