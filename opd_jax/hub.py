"""Tells a name that the hub refuses from a hub that does not answer."""

import huggingface_hub

from opd_jax.errors import TemporaryError, UserError


def hub_error(message: str, cause: Exception) -> UserError:
    """`cause` is from the hub's client, datasets or the network, which each have errors of their own."""
    if status := getattr(getattr(cause, "response", None), "status_code", None):
        temporary = status in (408, 429) or status >= 500
    elif isinstance(cause, huggingface_hub.errors.LocalEntryNotFoundError):  # no answer, and nothing in the cache
        temporary = True
    else:
        temporary = not isinstance(cause, ValueError | FileNotFoundError)
    return (TemporaryError if temporary and not huggingface_hub.constants.HF_HUB_OFFLINE else UserError)(message)
