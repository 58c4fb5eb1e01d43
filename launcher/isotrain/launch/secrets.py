"""Keep the environment's secrets out of logs and messages."""

import os
from collections.abc import Mapping
from typing import Any

from isotrain.support.credentials import MASK, URL_PASSWORD, is_secret, without_credentials
from isotrain.support.errors import UserError

_SHORTEST = 8  # Anything shorter would also match ordinary text.
_SHORTEST_REFUSED = 16  # Refusing a config over a chance match is worse than masking some text.


def find_secrets() -> dict[str, str]:
    """Map each secret to its variable, longest first. Every line of a value is a secret."""
    found: dict[str, str] = {}
    for name, value in os.environ.items():
        texts = [password for _, password in URL_PASSWORD.findall(value)]
        if is_secret(name, value):
            texts += [line.strip() for line in value.splitlines()]
        found |= {text: name for text in texts if len(text) >= _SHORTEST}
    return dict(sorted(found.items(), key=lambda item: -len(item[0])))


def redact(text: str, secrets: Mapping[str, str] | None = None) -> str:
    for secret in find_secrets() if secrets is None else secrets:
        text = text.replace(secret, MASK)
    return text


def refuse_secrets(values: Mapping[str, Any]) -> None:
    """Refuse a config that holds a secret, because it is saved with its run and gets shared."""
    messages = [
        f"{key} holds the value of ${name}, which would be saved in the run's folder. "
        "Leave it out of the config, and let the library that needs it read the variable."
        for secret, name in find_secrets().items()
        for key, value in values.items()
        if len(secret) >= _SHORTEST_REFUSED and secret in str(value)
    ]
    messages = messages or [
        f"{key} has a password or a signature in an address, which would be saved in the run's "
        "folder. Give it in the environment, as with fsspec's FSSPEC_* variables."
        for key, value in values.items()
        if without_credentials(str(value)) != str(value)
    ]
    if messages:
        raise UserError(*messages)
