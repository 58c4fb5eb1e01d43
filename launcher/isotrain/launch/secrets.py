"""Keep the environment's secrets out of logs and messages."""

import os
import re

MASK = "[secret]"
_SECRET_NAME = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?|(API)?KEY)(_|$)", re.I)
_URL_PASSWORD = re.compile(r"://[^/:@\s]+:([^/@\s]+)@")
_SHORTEST = 8  # anything shorter would also match ordinary text


def secret_values() -> list[str]:
    """Values of variables named like secrets, and passwords inside URLs; the longest first."""
    found = {value for name, value in os.environ.items() if _SECRET_NAME.search(name)}
    found = {value for value in found if not os.path.exists(value)}  # noqa: PTH110  (never raises)
    found.update(match for value in os.environ.values() for match in _URL_PASSWORD.findall(value))
    lines = {line.strip() for value in found for line in value.splitlines()}
    return sorted((line for line in lines if len(line) >= _SHORTEST), key=len, reverse=True)


def redact(text: str, secrets: list[str] | None = None) -> str:
    for secret in secret_values() if secrets is None else secrets:
        text = text.replace(secret, MASK)
    return text
