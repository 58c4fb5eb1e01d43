"""Finds the image that a record names or holds, and decodes it within limits."""

import base64
import io
import warnings
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from isotrain.support.errors import UserError

MOST_PIXELS = 80_000_000
MOST_BYTES = 100_000_000
# Some of Pillow's other formats would start another program on the user's data.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")


@dataclass(frozen=True)
class ImageFile:
    source: Path | bytes  # still encoded
    digest: int

    @classmethod
    def found(cls, value: Any, folder: Path) -> "ImageFile":
        """A relative path is tried in `folder` first, and then in the working directory."""
        if isinstance(value, dict):
            value = value.get("bytes") or value.get("path") or value.get("url")
        if isinstance(value, str) and value.startswith("data:"):
            try:
                value = base64.b64decode(value.partition(";base64,")[2])
            except ValueError:
                raise UserError("an image's data: URL is not valid base64.") from None
        if not isinstance(value, str | bytes):
            raise UserError(f"an image must be a path or a file's bytes, and is {value!r:.40}.")
        source = _located(value, folder) if isinstance(value, str) else value
        return cls(source, xxhash.xxh3_64_intdigest(_content(source)))

    @property
    def name(self) -> str:
        return _name(self.source)

    def decoded(self) -> Any:
        """As a person sees it: upright, in RGB, and on white where it is transparent."""
        from PIL import Image

        content, name = _content(self.source), self.name
        if xxhash.xxh3_64_intdigest(content) != self.digest:
            raise UserError(f"{name} has changed since the run began. Put the earlier one back.")
        try:
            with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
                image = Image.open(io.BytesIO(content), formats=_FORMATS)  # reads only the header
            if image.width * image.height <= MOST_PIXELS:
                return _upright_rgb(image)
        except Image.DecompressionBombError:
            pass
        except Image.UnidentifiedImageError:
            raise UserError(f"{name} is none of {', '.join(_FORMATS)}. Convert it.") from None
        except Exception as error:  # each decoder raises its own kinds
            raise UserError(f"{name} is broken: {error}. Replace it.") from error
        raise UserError(f"{name} has more than {MOST_PIXELS:,} pixels. Scale it down.")


def _upright_rgb(image: Any) -> Any:
    import numpy as np
    from PIL import Image, ImageOps

    image = ImageOps.exif_transpose(image)
    if image.mode in ("I", "F") or image.mode.startswith("I;16"):  # Pillow would clip at 255.
        values = np.nan_to_num(np.asarray(image, np.float64))
        scales = (65535,) if image.mode.startswith("I;16") else (1, 255, 65535, values.max())
        white = next(scale for scale in scales if scale >= values.max())
        image = Image.fromarray((values.clip(0) / white * 255).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _located(name: str, folder: Path) -> Path:
    if name.startswith(("http://", "https://")):
        raise UserError(f"the image {name:.200} is not fetched. Download it, and give its path.")
    for start in (folder, Path()):
        with suppress(OSError, RuntimeError):  # a name that is too long, or an unknown ~user
            if (path := start / Path(name).expanduser()).is_file():
                return path.absolute()
    places = " or ".join(dict.fromkeys(str(start.absolute()) for start in (folder, Path())))
    raise UserError(f"there is no image {name!r:.200}. A relative path starts at {places}.")


def _content(source: Path | bytes) -> bytes:
    try:
        if (len(source) if isinstance(source, bytes) else source.stat().st_size) > MOST_BYTES:
            raise UserError(f"{_name(source)} has more than {MOST_BYTES:,} bytes. Scale it down.")
        return source if isinstance(source, bytes) else source.read_bytes()
    except OSError as error:
        raise UserError(f"{_name(source)} cannot be read: {error.strerror}.") from error


def _name(source: Path | bytes) -> str:
    return f"an image of {len(source):,} bytes" if isinstance(source, bytes) else str(source)
