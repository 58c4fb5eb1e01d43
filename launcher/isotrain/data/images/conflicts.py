"""The options that rows with images rule out, and the options that need images."""

from isotrain.config.schema import Config

NO_PACKING = "Rows with images need data.pack=false, since a model takes a row for one chat."


def image_problems(config: Config, has_images: bool) -> list[str]:
    """The options that cannot work with images, or that would do nothing without them."""
    if not has_images:
        given = (key for key in ("train_towers", "image_processor") if getattr(config.model, key))
        return [
            f"model.{key} has no effect, since no row has an image. Remove it." for key in given
        ]
    parallel, parted = config.parallel, "an image's tokens would be parted"
    conflicts = (
        (parallel.pipeline > 1, "parallel.pipeline=1", "no stage holds the vision tower"),
        (parallel.context > 1, "parallel.context=1", parted),
        (parallel.sequence, "parallel.sequence=false", parted),
    )
    found = [f"Rows with images need {fix}, since {why}." for used, fix, why in conflicts if used]
    if config.data.pack:
        found.append(NO_PACKING)
    return found
