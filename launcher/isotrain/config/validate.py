"""Builds dataclasses from unchecked values. pydantic checks each, and all mistakes are collected.

We use pydantic's core, since importing its models would double the time to report a typo.
"""

import dataclasses
import enum
import functools
import operator
import types
import typing
from collections import abc
from pathlib import Path, PurePath
from typing import Any, Literal

from pydantic_core import CoreSchema, SchemaValidator, ValidationError, core_schema

from isotrain.config.options import OptionInfo, info_of, key_fields
from isotrain.config.suggest import one_of
from isotrain.config.text import Unquoted, read_brackets, read_scalar, read_untyped, split_commas
from isotrain.support.errors import UserError

_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
_LISTS = (list, tuple, abc.Sequence)
_MAPPINGS = (dict, abc.Mapping)
_before = core_schema.no_info_before_validator_function
_then = core_schema.no_info_after_validator_function
_LIMITS = (  # We check these ourselves, because pydantic would round a 63-bit seed to a float.
    ("minimum", operator.ge, "at least"),
    ("maximum", operator.le, "at most"),
    ("above", operator.gt, "above"),
    ("below", operator.lt, "below"),
)


@dataclasses.dataclass(frozen=True)
class Problem:
    key: str
    text: str | None  # None for an unknown key, whose message `keys.explain` writes


@functools.cache
def types_of(section: type) -> dict[str, Any]:
    """The annotation of each key of a dataclass."""
    hints = typing.get_type_hints(section)
    return {field.name: hints[field.name] for field in key_fields(section)}


def default_of(field: dataclasses.Field[Any]) -> Any:
    missing = dataclasses.MISSING
    return field.default if field.default_factory is missing else field.default_factory()


def members_of(kind: Any) -> tuple[Any, ...]:
    is_union = typing.get_origin(kind) in (typing.Union, types.UnionType)
    return typing.get_args(kind) if is_union else (kind,)


def is_section(kind: Any) -> bool:
    return isinstance(kind, type) and dataclasses.is_dataclass(kind)


def is_supported(kind: Any, seen: tuple[Any, ...] = ()) -> bool:
    """Whether values of this type can be read from a command line, and saved."""
    origin = typing.get_origin(kind) or kind
    if origin in (*_LISTS, *_MAPPINGS, typing.Union, types.UnionType):
        return all(inner is ... or is_supported(inner, seen) for inner in typing.get_args(kind))
    if is_section(kind):
        inner_kinds = types_of(kind).values()
        return kind not in seen and all(is_supported(inner, (*seen, kind)) for inner in inner_kinds)
    return kind in (*_NAMES, Path, Any, object, type(None)) or bool(choices_of(kind))


def is_text(kind: Any) -> bool:
    return all(member in (str, Path, type(None)) for member in members_of(kind))


def choices_of(kind: Any) -> dict[str, Any]:
    """The fixed values that a type allows, by their spelling."""
    choices: dict[str, Any] = {}
    for member in members_of(kind):
        if typing.get_origin(member) is Literal:
            choices |= {show(value): value for value in typing.get_args(member)}
        elif isinstance(member, type) and issubclass(member, enum.Enum):
            choices |= {show(item.value): item for item in member}
        elif member is bool:
            choices |= {"true": True, "false": False}
    return choices


def describe(kind: Any) -> str:
    words: list[str] = []
    for member in members_of(kind):
        origin, arguments = typing.get_origin(member) or member, typing.get_args(member)
        if choices := choices_of(member):
            words += choices
        elif origin is tuple and arguments and ... not in arguments:
            words.append(f"a list of {len(arguments)}")
        elif origin in _LISTS:
            words.append("a list")
        elif origin in _MAPPINGS or is_section(origin):
            words.append("a mapping")
        else:
            others = {Path: "a path", type(None): "null", Any: "anything"}
            words.append((_NAMES | others).get(origin, getattr(origin, "__name__", str(origin))))
    return one_of(dict.fromkeys(words))


def describe_limits(info: OptionInfo) -> str:
    limits = [(words, getattr(info, name)) for name, _, words in _LIMITS]
    return " and ".join(f"{words} {limit}" for words, limit in limits if limit is not None)


def show(value: Any) -> str:
    """Spell a value as on the command line."""
    if isinstance(value, list | tuple):
        return f"[{','.join(map(show, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{show(item)}" for key, item in value.items()) + "}"
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    return show(value.value) if isinstance(value, enum.Enum) else str(value)


def build(section: type, values: Any, at: str, problems: list[Problem]) -> Any:
    """Return the section, with a default for each wrong value, or None if it cannot be built."""
    values = {} if values is None else read_brackets(values)
    kinds = types_of(section)
    if not isinstance(values, dict):
        example = f"{at}.{next(iter(kinds), 'KEY')}"
        text = f"{at}={show(values)}: {at} is a section. Set one of its keys, such as {example}."
        problems.append(Problem(at, text))
        values = {}
    problems += [Problem(f"{at}.{name}", None) for name in values if name not in kinds]
    settled, complete = {}, True
    for field in key_fields(section):
        key, name, default = f"{at}.{field.name}", field.name, default_of(field)
        if name in values:
            found: list[Problem] = []
            value = read_value(kinds[name], values[name], key, info_of(field), found)
            if not found:
                settled[name] = value
            elif show(read_untyped(values[name])) != show(default):
                problems += found  # A default need not fit its type, as in `name: str = None`.
        elif default is dataclasses.MISSING:
            problems.append(Problem(key, f"{key} has no default. Set it."))
        if name not in settled and default is dataclasses.MISSING:
            complete = False
    try:
        return section(**settled) if complete else None
    except (ValueError, TypeError, AssertionError, UserError) as error:  # from __post_init__
        problems.append(Problem(at, f"{at}: {error}"))
        return None


def read_value(kind: Any, value: Any, key: str, info: OptionInfo, problems: list[Problem]) -> Any:
    if isinstance(value, Unquoted) and value == "???":
        problems.append(Problem(key, f"{key} is left open by the recipe. Add {key}=VALUE."))
        return None
    try:
        result = SchemaValidator(_schema(kind)).validate_python(value, context=(key, problems))
    except ValidationError:
        text = f"{key}={show(value)} is not valid. Use {describe(kind)}."
        if isinstance(value, Unquoted) and len(split_commas(value)) > 1:
            is_list = "a list" in describe(kind)
            text += f" Write a list as [{value}]." if is_list else " To sweep values, add -m."
        problems.append(Problem(key, text))
        return None
    items = result if isinstance(result, list | tuple) else [result]
    numbers = [item for item in items if type(item) in (int, float)]
    limits = [(holds, getattr(info, name)) for name, holds, _ in _LIMITS]
    if not all(limit is None or holds(n, limit) for n in numbers for holds, limit in limits):
        text = f"{key}={show(value)} is out of range. It must be {describe_limits(info)}."
        problems.append(Problem(key, text))
    return result


def _schema(kind: Any, beside_text: bool = False) -> CoreSchema:
    """pydantic's schema for a type, after a step that parses command-line text as that type."""
    origin, arguments = typing.get_origin(kind) or kind, typing.get_args(kind)
    if len(members := members_of(kind)) > 1:
        texts = [member for member in members if member in (str, Path)]
        ordered = sorted(members, key=lambda member: (member in texts, member is float))
        options: list[Any] = [_schema(member, bool(texts)) for member in ordered]
        return core_schema.union_schema(options, mode="left_to_right")
    if origin is tuple and arguments and ... not in arguments:
        return _before(read_brackets, core_schema.tuple_schema([_schema(a) for a in arguments]))
    if origin in _LISTS:
        items = core_schema.list_schema(_schema(arguments[0] if arguments else Any))
        return _before(read_brackets, _then(tuple, items) if origin is tuple else items)
    if origin in _MAPPINGS:
        names, values = arguments or (str, Any)
        mapping = core_schema.dict_schema(_before(Unquoted, _schema(names)), _schema(values))
        return _before(read_brackets, mapping)
    if is_section(kind):
        section = core_schema.with_info_after_validator_function(
            lambda given, info: build(kind, given, *info.context), core_schema.dict_schema()
        )
        return _before(read_brackets, section)
    if kind in (Any, object):
        return _before(read_untyped, core_schema.any_schema())
    return _before(functools.partial(_read_as, kind, beside_text), _scalar_schema(kind))


def _scalar_schema(kind: Any) -> CoreSchema:
    if choices := choices_of(kind):
        by_name = getattr(kind, "__members__", {})
        words = {
            word: choices[show(truth)] for word, truth in _TRUTH.items() if show(truth) in choices
        }
        spellings = {**by_name, **words, **choices}
        return _then(spellings.get, core_schema.literal_schema(list(spellings)))
    if kind in (str, Path):  # str_schema refuses a file name that is not UTF-8
        text = core_schema.is_instance_schema((str, PurePath, int, float))
        return _then(lambda value: kind(str(value)), text)
    if kind is float:
        return core_schema.float_schema(allow_inf_nan=False)
    return core_schema.int_schema() if kind is int else core_schema.none_schema()


def _read_as(kind: Any, beside_text: bool, value: Any) -> Any:
    is_word = isinstance(value, Unquoted) and isinstance(read_scalar(value), str)
    if beside_text and is_word and kind in (bool, int, float, type(None)):
        raise ValueError("text")  # Where text is allowed too, `2024_01` names a file.
    if choices := choices_of(kind):
        spelling = show(value)
        is_truth = spelling not in choices and spelling.lower() in _TRUTH
        return spelling.lower() if is_truth else spelling
    if isinstance(value, bool):
        raise ValueError("true and false are neither numbers nor text")
    if kind is int and isinstance(value, str | float) and set(str(value)) & set(".eE"):
        number = float(value)  # as in 1e4
        return int(number) if number.is_integer() else number
    if kind is type(None) and is_word and value in ("None", "none"):
        return None
    return value
