"""Whether the hub answers. If not, its client would retry each file for half a minute."""

import functools
import time
import warnings

from huggingface_hub import constants, get_session

from snugfit.errors import SnugfitWarning

_PATIENCE_SECONDS, _REMEMBERED_SECONDS = 15, 600
_START = time.monotonic()


def reaches_hub() -> bool:
    if constants.HF_HUB_OFFLINE:
        return False
    return _answers(constants.ENDPOINT, (time.monotonic() - _START) // _REMEMBERED_SECONDS)


@functools.lru_cache(1)
def _answers(endpoint: str, _period: float) -> bool:
    """Any answer counts, a refusal too."""
    for _ in range(2):
        try:
            get_session().head(endpoint, timeout=_PATIENCE_SECONDS, follow_redirects=False)
        # The errors are those of whichever HTTP library this release of the client uses.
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
