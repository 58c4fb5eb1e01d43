"""What is particular to rows with images: when their cache is stale, and what they rule out."""

from pathlib import Path

import xxhash

from isotrain.config.schema import Config
from isotrain.data.images.vision import Vision
from isotrain.data.store import Store
from isotrain.support.digests import digest_of

NO_PACKING = "Rows with images need data.pack=false, since a model takes a row for one chat."


def image_stamp(store: Store, vision: Vision | None) -> str | None:
    """All that a store's images depend on and that its key lacks. None if it has no image."""
    if not store.has_images:
        return None
    files = xxhash.xxh3_128()
    for path in store.image_paths():
        state = path.stat() if path.is_file() else None
        files.update(str(state and (state.st_size, state.st_mtime_ns, state.st_ctime_ns)).encode())
    folders = [Path.cwd(), *(Path(name).absolute().parent for name, _ in store.files)]
    return digest_of([files.hexdigest(), folders, vision and vision.identity])


def image_problems(config: Config, has_images: bool) -> list[str]:
    """The options that cannot work with images, or that would do nothing without them."""
    if not has_images:
        given = (key for key in ("train_towers", "image_processor") if getattr(config.model, key))
        return [
            f"model.{key} has no effect, since no row has an image. Remove it." for key in given
        ]
    parallel = config.parallel
    causes = {
        "parallel.pipeline=1": parallel.pipeline > 1 and "no stage holds the vision tower",
        "parallel.context=1": parallel.context > 1 and "an image's tokens would be parted",
        "parallel.sequence=false": parallel.sequence and "an image's tokens would be parted",
    }
    found = [f"Rows with images need {fix}, since {why}." for fix, why in causes.items() if why]
    return found + [NO_PACKING] * config.data.pack
