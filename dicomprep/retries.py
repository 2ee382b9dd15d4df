"""Trying again after a failure that may pass. Buckets, web servers and a PACS all get the same patience."""

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")
PAUSES = (0.5, 2.0, 5.0)  # seconds before each new try


def retrying(action: Callable[[], T], may_pass: Callable[[BaseException], bool], rounds: int = 1) -> T:
    """Run `action`, and again after each pause for as long as it fails with an error that `may_pass`.

    Args:
        action: What to try.
        may_pass: Says of an error whether another try may help.
        rounds: How often to go through the pauses.
    """
    import tenacity

    pauses = PAUSES * rounds
    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(lambda error: isinstance(error, Exception) and may_pass(error)),
        stop=tenacity.stop_after_attempt(len(pauses) + 1),
        wait=tenacity.wait_chain(*map(tenacity.wait_fixed, pauses)),
        reraise=True,
    )(action)
