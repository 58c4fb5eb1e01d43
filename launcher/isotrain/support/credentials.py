"""Finds secrets: in an environment variable, and as a password or a signature in a URL."""

import os
import re

MASK = "[secret]"
_SECRET_NAME = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?|(API)?KEY)(_|$)", re.I)
URL_PASSWORD = re.compile(r"(?<=://)([^/:@\s]*:)([^/?#\s]+)(?=@)")
_URL_SIGNATURE = re.compile(
    r"([?&][\w-]*(?:token|sig|signature|secret|password|key)=)([^&\s]+)", re.I
)


def is_secret(name: str, value: str) -> bool:
    """A path to a key is no secret, and nor is a tokenizer's `<|token|>`."""
    harmless = not value or os.path.lexists(value) or value.startswith("<")
    return bool(_SECRET_NAME.search(name)) and not harmless


def without_credentials(text: str) -> str:
    if "://" not in text:
        return text
    return _URL_SIGNATURE.sub(rf"\1{MASK}", URL_PASSWORD.sub(rf"\1{MASK}", text))
