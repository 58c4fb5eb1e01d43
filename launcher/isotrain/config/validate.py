"""Builds dataclasses from loose values, by their annotations, and collects every mistake."""

import dataclasses
import enum
import functools
import math
import operator
import types
import typing
from collections import abc
from pathlib import Path, PurePath
from typing import Any, Literal

from isotrain.config.options import OptionInfo, info_of
from isotrain.config.suggest import one_of
from isotrain.config.text import Unquoted, read_brackets, read_scalar, read_untyped, split_commas
from isotrain.errors import UserError

_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
_LISTS = (list, tuple, abc.Sequence)
_MAPPINGS = (dict, abc.Mapping)
_LIMITS = (
    ("minimum", operator.ge, "at least"),
    ("maximum", operator.le, "at most"),
    ("above", operator.gt, "above"),
    ("below", operator.lt, "below"),
)


@dataclasses.dataclass(frozen=True)
class Problem:
    key: str
    text: str | None  # None: no such key


class _Mismatch(Exception):
    pass


@functools.cache
def types_of(section: type) -> dict[str, Any]:
    """The annotation of each key of a dataclass."""
    hints = typing.get_type_hints(section)
    return {field.name: hints[field.name] for field in dataclasses.fields(section) if field.init}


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
    """Return the section, with its default in place of each wrong value; None if it cannot be."""
    values = {} if values is None else read_brackets(values)
    kinds = types_of(section)
    if not isinstance(values, dict):
        example = f"{at}.{next(iter(kinds), 'KEY')}"
        text = f"{at}={show(values)}: {at} is a section. Set one of its keys, such as {example}."
        problems.append(Problem(at, text))
        values = {}
    problems += [Problem(f"{at}.{name}", None) for name in values if name not in kinds]
    settled, complete = {}, True
    for field in (field for field in dataclasses.fields(section) if field.init):
        key = f"{at}.{field.name}"
        if field.name in values:
            before = len(problems)
            value = read_value(kinds[field.name], values[field.name], key, info_of(field), problems)
            if len(problems) == before:
                settled[field.name] = value
            elif _is_default(values[field.name], field):
                del problems[before:]  # as in a plugin's `name: str = None`
        if field.name not in settled and default_of(field) is dataclasses.MISSING:
            complete = False
            if field.name not in values:
                problems.append(Problem(key, f"{key} has no default. Set it."))
    try:
        return section(**settled) if complete else None
    except (ValueError, TypeError, AssertionError, UserError) as error:  # from __post_init__
        problems.append(Problem(at, f"{at}: {error}"))
        return None


def _is_default(value: Any, field: dataclasses.Field[Any]) -> bool:
    return default_of(field) is not dataclasses.MISSING and show(read_untyped(value)) == show(
        default_of(field)
    )


def read_value(kind: Any, value: Any, key: str, info: OptionInfo, problems: list[Problem]) -> Any:
    if isinstance(value, Unquoted) and value == "???":
        problems.append(Problem(key, f"{key} is left open by the recipe. Add {key}=VALUE."))
        return None
    try:
        result = _convert(kind, value, key, problems)
    except _Mismatch:
        text = f"{key}={show(value)} is not valid. Use {describe(kind)}."
        if isinstance(value, Unquoted) and len(split_commas(value)) > 1:
            is_list = "a list" in describe(kind)
            text += f" Write a list as [{value}]." if is_list else " To sweep values, add -m."
        problems.append(Problem(key, text))
        return None
    numbers = result if isinstance(result, list | tuple) else [result]
    for number in (number for number in numbers if type(number) in (int, float)):
        limits = [(holds, getattr(info, name)) for name, holds, _ in _LIMITS]
        if not all(limit is None or holds(number, limit) for holds, limit in limits):
            text = f"{key}={show(value)} is out of range. It must be {describe_limits(info)}."
            problems.append(Problem(key, text))
            break
    return result


def _convert(kind: Any, value: Any, key: str, problems: list[Problem]) -> Any:
    members = members_of(kind)
    if len(members) > 1:
        return _convert_union(members, value, key, problems)
    origin, arguments = typing.get_origin(kind) or kind, typing.get_args(kind)
    if kind in (Any, object):
        return read_untyped(value)
    if origin in _LISTS:
        return _convert_list(origin, arguments, read_brackets(value), key, problems)
    if origin in _MAPPINGS or is_section(kind):
        mapping = read_brackets(value)
        if not isinstance(mapping, dict):
            raise _Mismatch
        if is_section(kind):
            return build(kind, mapping, key, problems)
        names, items = arguments or (str, Any)
        return {
            _convert(names, Unquoted(name), key, problems): _convert(
                items, item, f"{key}.{name}", problems
            )
            for name, item in mapping.items()
        }
    return _convert_scalar(kind, value)


def _convert_union(members: tuple[Any, ...], value: Any, key: str, problems: list[Problem]) -> Any:
    texts = [member for member in members if member in (str, Path)]
    # Beside text, only what is plainly a number counts as one: `2024_01` names a file.
    only_text = texts and isinstance(value, Unquoted) and isinstance(read_scalar(value), str)
    for member in sorted(members, key=lambda member: (member in texts, member is float)):
        if only_text and member in (bool, int, float, type(None)):
            continue
        try:
            return _convert(member, value, key, problems)
        except _Mismatch:
            continue
    raise _Mismatch


def _convert_list(
    origin: Any, arguments: tuple[Any, ...], value: Any, key: str, problems: list[Problem]
) -> Any:
    if not isinstance(value, list | tuple):
        raise _Mismatch
    fixed = origin is tuple and arguments and ... not in arguments
    kinds = arguments if fixed else (arguments[:1] or (Any,)) * len(value)
    if len(kinds) != len(value):
        raise _Mismatch
    items = [_convert(kind, item, key, problems) for kind, item in zip(kinds, value, strict=True)]
    return tuple(items) if origin is tuple else items


def _convert_scalar(kind: Any, value: Any) -> Any:
    if isinstance(value, list | tuple | dict):
        raise _Mismatch
    if choices := choices_of(kind):
        spelling = show(value)
        if spelling not in choices and spelling.lower() in _TRUTH:
            spelling = show(_TRUTH[spelling.lower()])
        if spelling in choices:
            return choices[spelling]
        if isinstance(kind, enum.EnumMeta) and spelling in kind.__members__:
            return kind[spelling]
    elif kind is type(None):
        if value is None or (isinstance(value, Unquoted) and value in ("None", "none")):
            return None
    elif kind in (int, float):
        return _convert_number(kind, value)
    elif kind in (str, Path) and (isinstance(value, str | PurePath) or type(value) in (int, float)):
        return kind(str(value))
    raise _Mismatch


def _convert_number(kind: type, value: Any) -> Any:
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        raise _Mismatch
    try:
        if kind is int and not isinstance(value, float) and not set(str(value)) & set(".eE"):
            return int(value)  # exactly, which a float is not above 2**53
        number = float(value)
    except (ValueError, OverflowError):
        raise _Mismatch from None
    if not math.isfinite(number) or (kind is int and not number.is_integer()):
        raise _Mismatch
    return kind(number)
