"""Keeps credentials out of everything that is written down.

A secret is replaced by a marker before a workflow is planned, and a task puts it back in memory. A declared secret is
read on the node, from its SecretSource. One that is only recognised, by its name or its place in a URL, travels to the
jobs in an environment variable. Either way, a job's processes hold it in a variable that is named after its marker.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hpckit.model.errors import InputError
from hpckit.model.numbers import ArrayList, is_number, spelled, text_of
from hpckit.shim.secrets import MARKER, PREFIX, held_secrets, mask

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
#: Whatever stands under such a name is a credential.
_CREDENTIAL_NAME = re.compile(
    r"(passw(or)?d|passphrase|_pwd|(^|_)(secret|(api|access|secret)_?key"
    r"|(access|api|auth|bearer|refresh|session|hf|github|gitlab)_?token))$",
    re.IGNORECASE,
)
#: Any other token is one only as a single text. A column or a list of them is data, and so is a language model's.
_TOKEN_NAME = re.compile(r"(^|_)token$", re.IGNORECASE)
_PLAIN_NAME = re.compile(r"(^|_)(eos|bos|pad|unk|sep|cls|mask|start|end|stop|special|per|first|last)_token$", re.I)
_HASH_ROUNDS = 100_000


@dataclass(frozen=True)
class SecretSource:
    """Where the param `name` is to be read: a variable, or a file by its absolute path."""

    name: str
    env: str | None = None
    file: str | None = None

    @property
    def marker(self) -> str:
        return _marker(f"param {self.name}")

    def read(self) -> str:
        """Raises InputError if this process cannot."""
        if self.file is None:
            secret, place = os.environ.get(self.env or "", ""), f"the variable {self.env}"
            remedy = f"Export {self.env} in this shell, or keep the secret in a file: {{type: secret, file: PATH}}."
        else:
            place, remedy = self.file, "Put the secret there, where the compute nodes can read it and only you may."
            try:
                secret = os.fsdecode(Path(self.file).read_bytes()).strip()
            except OSError as error:
                raise InputError(f"the secret {self.name} cannot be read: {error.strerror}", remedy, place) from None
        if not secret:
            raise InputError(f"the secret {self.name} is needed, and {place} holds nothing", remedy)
        return secret


def conceal(value: Any, vault: dict[str, str], name: str = "") -> Any:
    """`value` with markers for its secrets, which go into `vault`. `name` is the key that the value stands under."""
    is_credential = _is_credential(name)
    if isinstance(value, str):
        is_token = _TOKEN_NAME.search(name) and not _PLAIN_NAME.search(name)
        if (is_credential or is_token) and value and "{{" not in value:
            return _keep(value, name, vault)
        return _URL.sub(lambda match: _conceal_url(match, vault), value)
    if is_credential and is_number(value):
        return _keep_scalar(value, name, vault)
    if is_credential and isinstance(value, list | tuple):
        return _like(value, [_conceal_item(item, vault, name) for item in value])
    return _walk(value, lambda item, key: conceal(item, vault, key))


def conceal_rows(rows: list[dict[str, Any]], vault: dict[str, str]) -> list[dict[str, Any]]:
    """As `conceal`, for a table. A credential is known by the rest of its row, where that is unlike any other."""
    if not rows:
        return []
    secret = [column for column in rows[0] if _is_credential(column)]
    plain = [conceal([row[column] for column in row if column not in secret], vault) for row in rows]
    counts = Counter(map(repr, plain)) if secret else Counter[str]()
    concealed = []
    for row, cells in zip(rows, plain, strict=True):
        own = dict(zip((column for column in row if column not in secret), cells, strict=True))
        for column in secret:
            if counts[repr(cells)] == 1 and _is_scalar(row[column]) and row[column] != "":
                own[column] = _keep_scalar(row[column], f"{column} {cells!r}", vault)
            else:
                own[column] = _conceal_item(row[column], vault, column)
        concealed.append({column: own[column] for column in row})
    return concealed


def _conceal_item(item: Any, vault: dict[str, str], name: str) -> Any:
    """Nothing but its value tells a swept credential from the others, so its marker comes from a slow hash of that."""
    if not _is_scalar(item) or item == "" or "{{" in str(item) or MARKER.fullmatch(str(item)):
        return conceal(item, vault)
    slow = hashlib.pbkdf2_hmac("sha256", os.fsencode(str(item)), os.fsencode(name), _HASH_ROUNDS)
    return _keep_scalar(item, f"{name} {slow.hex()}", vault)


def _is_scalar(value: object) -> bool:
    return isinstance(value, str) or is_number(value)


def _keep_scalar(secret: str | float, identity: str, vault: dict[str, str]) -> str:
    if isinstance(secret, str):
        return _keep(secret, identity, vault)
    return _keep(text_of(secret), identity, vault, kind="N")


def without_markers(name: str) -> str:
    """For the name of a folder, which must not turn into the secret where a path is revealed."""
    return MARKER.sub(lambda marker: f"secret-{marker[0][-12:].lower()}", name)


def markers_in(value: object) -> tuple[str, ...]:
    return tuple(sorted(set(MARKER.findall(json.dumps(value)))))


def redact(text: str) -> str:
    """Text for a log or a record: no secret of this job, and no credential in a URL."""
    return str(conceal(redact_value(text), {}))


def redact_each(texts: Iterable[str]) -> list[str]:
    """As `redact`, with one look at the environment for them all."""
    return [str(conceal(text, {})) for text in redact_value(list(texts))]


def redact_value(value: Any) -> Any:
    """A JSON value with markers for this job's secrets. A later task that reads the value gets them back."""
    held = held_secrets()

    def visit(item: Any) -> Any:
        if isinstance(item, str):
            return mask(item, held)
        if isinstance(item, Mapping):
            return {visit(key): visit(entry) for key, entry in item.items()}
        if isinstance(item, list):
            return [visit(entry) for entry in item]
        return held.get(str(item), item) if type(item) in (int, float) else item

    return visit(value) if held else value


def reveal(value: Any) -> Any:
    if not isinstance(value, str):
        return _walk(value, lambda item, _: reveal(item))
    revealed = MARKER.sub(_from_environment, value)
    if value.startswith(f"{PREFIX}N") and MARKER.fullmatch(value):
        number = int(revealed) if revealed.lstrip("+-").isdecimal() else float(revealed)
        return spelled(number, revealed)
    return revealed


def unstored_credential() -> InputError:
    return InputError(
        "this needs a credential that was given to `submit`, and credentials are never stored in a run",
        "Submit again with the same params, adding --retry. A param of type secret is read anew each time.",
    )


def _is_credential(name: str) -> bool:
    """Names count alike as access_token, access-token and accessToken."""
    return bool(name and _CREDENTIAL_NAME.search(re.sub(r"(?<=[a-z0-9])(?=[A-Z])|-", "_", name)))


def _walk(value: Any, visit: Callable[[Any, str], Any]) -> Any:
    if isinstance(value, Mapping):
        return {key: visit(item, str(key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return _like(value, [visit(item, "") for item in value])
    return value


def _like(original: list[Any] | tuple[Any, ...], items: list[Any]) -> Any:
    """A sequence of the same kind. An array in which a marker stands is a list, since its dtype may not hold that."""
    if isinstance(original, ArrayList):
        return original if items == original else items
    return type(original)(items)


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


def _keep(secret: str, identity: str, vault: dict[str, str], kind: str = "") -> str:
    if "{{" in secret or MARKER.fullmatch(secret):
        return secret  # what a placeholder stands for is concealed where it is given
    while True:
        marker = _marker(identity, kind)
        if vault.setdefault(marker, secret) == secret:
            return marker
        identity += "+"  # the same name holds another secret in another step


def _marker(identity: str, kind: str = "") -> str:
    return f"{PREFIX}{kind}{hashlib.sha256(identity.encode()).hexdigest()[:12].upper()}"


def _from_environment(match: re.Match[str]) -> str:
    if match[0] not in os.environ:
        raise unstored_credential()
    return os.environ[match[0]]
