"""Keeps credentials out of everything that is written down.

A secret is replaced by a marker before a workflow is planned. Its value travels to the jobs in an environment
variable named after the marker, and a task puts it back in memory.
"""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from hpckit.model.errors import InputError

_PLACEHOLDER = r"\{\{[^{}\n]{0,200}\}\}"
_URL = re.compile(
    rf"\b([a-z][a-z0-9+.-]{{0,20}}://)(?:((?:(?>{_PLACEHOLDER}|[^\s/'\"]))+)@)?"
    rf"((?:{_PLACEHOLDER}|[^\s?'\"])*+)(?:\?((?:{_PLACEHOLDER}|[^\s'\"])*+))?",
    re.IGNORECASE,
)
# A bare `key` names a data set as often as an account, so it counts only if it is as long as an API key.
_SIGNED = re.compile(
    r"(^|&)([\w.-]*(sig|signature|token|secret|credential|password|auth|(api|access|auth|secret)[_-]?key)=|key=[^&]{20})",
    re.IGNORECASE,
)
_SECRET_NAME = re.compile(r"(^|_)(token|secret|password|passwd|(api|access|secret)_?key)$", re.IGNORECASE)
#: A language model's tokens are no secrets.
_PLAIN_NAME = re.compile(r"(^|_)(eos|bos|pad|unk|sep|cls|mask|start|end|stop|special|per|first|last)_token$", re.I)
_MARKER = re.compile(r"HPCKIT_SECRET_[0-9A-F]{12}")


def conceal(value: Any, vault: dict[str, str], name: str = "") -> Any:
    """`value` with markers for its secrets, which go into `vault`. `name` is the key that the value stands under."""
    if isinstance(value, str):
        if _SECRET_NAME.search(name) and not _PLAIN_NAME.search(name) and value and "{{" not in value:
            return _keep(value, name, vault)
        return _URL.sub(lambda match: _conceal_url(match, vault), value)
    return _walk(value, lambda item, key: conceal(item, vault, key))


def redact(text: str) -> str:
    """Text for a log or a record: no secret of this job, and no credential in a URL."""
    for name, secret in os.environ.items():
        if _MARKER.fullmatch(name) and len(secret) > 3:
            text = text.replace(secret, name)
    return str(conceal(text, {}))


def reveal(value: Any) -> Any:
    if isinstance(value, str):
        return _MARKER.sub(_from_environment, value)
    return _walk(value, lambda item, _: reveal(item))


def _walk(value: Any, visit: Callable[[Any, str], Any]) -> Any:
    if isinstance(value, Mapping):
        return {key: visit(item, str(key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(visit(item, "") for item in value)
    return value


def _conceal_url(match: re.Match[str], vault: dict[str, str]) -> str:
    scheme, user, rest, query = match.groups()
    # The marker depends on the address alone, so a URL that is signed anew is still the same input.
    if user and "{{" not in user and (":" in user or scheme.startswith("http")):
        user = _keep(user, f"user of {rest}", vault)
    elif user and ":" in user:
        name, _, password = user.partition(":")
        user = f"{name}:{_keep(password, f'password of {rest}', vault)}"
    if query and _SIGNED.search(query):
        parts = query.split("&")
        address = f"{rest}?{'&'.join(part for part in parts if not _is_signing(part))}"
        if "{{" in query:
            query = "&".join(_keep(p, f"part of {address}", vault) if _is_signing(p) else p for p in parts)
        else:
            query = _keep(query, f"query of {address}", vault)
    return f"{scheme}{f'{user}@' if user else ''}{rest}{'' if query is None else f'?{query}'}"


def _is_signing(part: str) -> bool:
    return bool(_SIGNED.search(part) or re.match(r"(x-amz-|x-goog-|expires=|s[et]=)", part, re.IGNORECASE))


def _keep(secret: str, identity: str, vault: dict[str, str]) -> str:
    if "{{" in secret or _MARKER.fullmatch(secret):
        return secret  # what a placeholder stands for is concealed where it is given
    while True:
        marker = f"HPCKIT_SECRET_{hashlib.sha256(identity.encode()).hexdigest()[:12].upper()}"
        if vault.setdefault(marker, secret) == secret:
            return marker
        identity += "+"  # the same name holds another secret in another step


def _from_environment(match: re.Match[str]) -> str:
    if match[0] not in os.environ:
        raise InputError(
            "this task needs a credential, and credentials are never stored in a run",
            "Submit the workflow again with the same params, adding --retry.",
        )
    return os.environ[match[0]]
