"""A model's own processor, which turns images into tokens and pixels."""

import io
import re
from collections.abc import Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from isotrain.config.sections.model import ModelConfig
from isotrain.config.sections.task import Task
from isotrain.config.suggest import did_you_mean
from isotrain.config.text import read_path
from isotrain.data.images.image_file import ImageFile
from isotrain.data.rows import Ints
from isotrain.support.errors import UserError
from isotrain.support.quantities import counted

Size = tuple[int, int]

_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
_TEXT_KEYS = ("input_ids", "attention_mask", "text_replacement_offsets")
_BLANK_SIZE = (64, 64)


class Vision:
    """It loads nothing until a row has an image. `source` is an id or a folder."""

    def __init__(self, source: str, options: ModelConfig, model_config: Any) -> None:
        self._source, self._options, self._config = source, options, model_config
        self.token_id: int = model_config.image_token_id  # the vision tower's output replaces it
        self._idle: list[Any] = []  # Processors are not thread-safe, so each call takes one out.
        self._cached_expansions = lru_cache(4096)(self._expansions)

    @cached_property
    def processor(self) -> Any:
        try:
            processor = self._load()
            trial = self._call(processor, [[_white(_BLANK_SIZE)]])
        except UserError:
            raise
        except Exception as error:  # a processor is a program, and may raise anything
            cause = " ".join(str(error).split())[:600]
            raise UserError(f"The processor of {self._options.name} fails: {cause}") from error
        marked = (ids := trial["input_ids"]) == self.token_id
        for key, value in trial.items():
            by_token = tuple(getattr(value, "shape", ids.shape)[:2]) == ids.shape
            known = key in _TEXT_KEYS or (key in _TOKEN_TYPES and (value == marked).all())
            if by_token and not known:
                raise UserError(
                    f"The processor of {self._options.name} makes {key}, which Isotrain cannot put "
                    "into a batch. Train this model on text, or use another."
                )
        self._idle.append(processor)
        return processor

    def _load(self) -> Any:
        from transformers import PROCESSOR_MAPPING, AutoImageProcessor

        source, overrides = str(read_path(self._source)), self._options.image_processor
        where: dict[str, Any] = {"revision": self._options.revision}
        # Pillow gives the same pixels on every host, whether or not it has torchvision.
        images = AutoImageProcessor.from_pretrained(source, backend="pil", **where, **overrides)
        known = [*images.valid_kwargs.__annotations__, *images.to_dict()]
        for key in overrides:
            if key not in known:
                raise UserError(
                    f"model.image_processor.{key} is not a setting of {type(images).__name__}."
                    + did_you_mean(key, known)
                )
        # The video processor needs torchvision and is never called, so `images` stands in for it.
        stock = PROCESSOR_MAPPING[type(self._config)]
        parts = {name: images for name in stock.get_attributes() if "tokenizer" not in name}
        lenient = type(stock.__name__, (stock,), {"check_argument_for_proper_class": lambda *_: 0})
        return lenient.from_pretrained(source, **where, **parts)  # type: ignore[attr-defined]

    @property
    def chat_template(self) -> Any:
        """The processor's, unless the user has chosen another. None leaves the tokenizer's."""
        chosen = self._options.chat_template or self._options.tokenizer
        return None if chosen else self.processor.chat_template

    @property
    def identity(self) -> Any:
        """All that can change an image's tokens, for the cache."""
        options = {k: v for k, v in vars(self.processor).items() if isinstance(v, int | str)}
        return [self.processor.image_processor.to_dict(), options, self.token_id]

    def _expansions(self, sizes: tuple[Size, ...]) -> tuple[list[str], int]:
        try:
            found = self._run([list(map(_white, sizes))])
        except ValueError as error:
            raise UserError(f"the model's processor refuses its images: {error}") from error
        texts = [image["replacement"] for image in found["text_replacement_offsets"][0]]
        return texts, int((found["input_ids"] == self.token_id).sum())

    def expanded(self, texts: Sequence[str], images: Sequence[ImageFile]) -> tuple[list[str], int]:
        """Replace each image's placeholder in the spans of a rendered chat with its tokens.

        Also returns how many tokens the vision tower fills. It decodes the images, to check them.
        """
        sizes = tuple(image.decoded().size for image in images)
        replacements, count = self._cached_expansions(sizes)
        placeholder, rest = self.processor.image_token, iter(replacements)
        if (found := sum(text.count(placeholder) for text in texts)) != len(images):
            raise UserError(
                f"the chat template writes {placeholder} {counted(found, 'time')} for "
                f"{counted(len(images), 'image')}. model.chat_template gives another template."
            )
        return [re.sub(re.escape(placeholder), lambda _: next(rest), text) for text in texts], count

    def inputs(self, lines: Sequence[Sequence[ImageFile]], input_ids: Any) -> dict[str, Any]:
        """The model's other arguments for a tensor of token ids, from each line's images."""
        images = [[image.decoded() for image in line] for line in lines if line]
        if not images:
            return {}
        found = self._run(images)
        marked = (input_ids == self.token_id).long()
        kept = (key for key in found if key not in _TEXT_KEYS)
        return {key: marked if key in _TOKEN_TYPES else found[key] for key in kept}

    @cached_property
    def blank(self) -> tuple[ImageFile, Ints]:
        """A small image, and its tokens."""
        _white(_BLANK_SIZE).save(content := io.BytesIO(), "PNG")
        ids = self._run([[_white(_BLANK_SIZE)]])["input_ids"][0]
        return ImageFile.found(content.getvalue(), Path()), np.array(ids.tolist(), np.int64)

    def _run(self, images: list[list[Any]]) -> Any:
        _ = self.processor  # This loads and checks the first processor.
        try:
            processor = self._idle.pop()
        except IndexError:  # Other threads are using them all.
            processor = self._load()
        try:
            return self._call(processor, images)
        finally:
            self._idle.append(processor)

    def _call(self, processor: Any, images: list[list[Any]]) -> Any:
        return processor(
            text=[" ".join([processor.image_token] * len(line)) for line in images],
            images=images,
            padding=True,
            add_special_tokens=False,
            return_tensors="pt",
            return_text_replacement_offsets=True,
            **self._options.image_processor,
        )


def why_no_images(task: Task) -> str:
    """Why a run has no `Vision`."""
    return f"{'this model' if task.takes_images else f'task={task.name}'} reads text alone"


def _white(size: Size) -> Any:
    from PIL import Image

    return Image.new("RGB", size, "white")
