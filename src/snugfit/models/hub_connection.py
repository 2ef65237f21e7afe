"""Checks that the hub answers, because its client retries each file for half a minute if not."""

import functools
import time
import warnings

from huggingface_hub import constants, get_session

from snugfit.errors import SnugfitWarning

_TIMEOUT_SECONDS, _CACHE_SECONDS = 15, 600
_START = time.monotonic()


def reaches_hub() -> bool:
    if constants.HF_HUB_OFFLINE:
        return False
    return _answers(constants.ENDPOINT, (time.monotonic() - _START) // _CACHE_SECONDS)


@functools.lru_cache(1)
def _answers(endpoint: str, _period: float) -> bool:
    """Any HTTP response counts, even a refusal. `_period` only makes the cached result expire."""
    for _ in range(2):
        try:
            get_session().head(endpoint, timeout=_TIMEOUT_SECONDS, follow_redirects=False)
        # The error's type depends on which HTTP library this release of the client uses.
        except Exception as error:
            reason = str(error) or type(error).__name__
        else:
            return True
    warnings.warn(
        f"{endpoint} cannot be reached ({reason}), so only files that were downloaded earlier "
        "are used.",
        SnugfitWarning,
        stacklevel=2,
    )
    return False
