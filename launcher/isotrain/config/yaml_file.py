"""Reads and writes YAML without YAML 1.1's guesses: `no`, `007` and `1.10` stay as typed."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from isotrain.config.text import MOST_DEPTH, TOO_DEEP, Unquoted, read_scalar
from isotrain.support.errors import UserError

KeyPath = tuple[str, ...]

_TAG = "tag:yaml.org,2002:"
_NULL, _MERGE = _TAG + "null", _TAG + "merge"
_MOST_VALUES = 100_000  # in a file, with its aliases written out


@dataclass(frozen=True)
class YamlDocument:
    values: dict[str, Any]
    lines: dict[KeyPath, int]
    text: str


def read_text(path: Path) -> str:
    """Read a settings file, in UTF-8 or, as PowerShell writes them, in UTF-16."""
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise UserError(f"{path}, line {line}: this is not UTF-8. Save it as UTF-8.") from None


def pasting_fault(text: str) -> str | None:
    """Name what copying from a web page may have left in a file that does not parse."""
    for number, line in enumerate(text.split("\n"), 1):
        if line.startswith("```"):
            return f"Remove the Markdown fence on line {number}."
        if "\N{NO-BREAK SPACE}" in line:
            return f"Line {number} has a no-break space: type a plain one."
    return None


def read_yaml(path: Path) -> YamlDocument:
    text = read_text(path)
    try:
        return _Loader(path, text).read_document()
    except yaml.YAMLError as error:
        raise UserError(_describe(path, text, error)) from None


def dump_yaml(values: dict[str, Any]) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1000)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        plain = read_scalar(text) == text and text != "???" and text.isprintable()
        return self.represent_scalar(_TAG + "str", text, style=None if plain else '"')


_Dumper.add_representer(str, _Dumper.represent_text)


class _Loader(yaml.SafeLoader):
    """PyYAML parses the file into nodes. We read the values from them, and note each key's line."""

    def __init__(self, path: Path, text: str) -> None:
        super().__init__(text)
        self.path, self.text = path, text
        self.lines: dict[KeyPath, int] = {}
        self.problems: list[str] = []
        self.depth = self.count = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > MOST_DEPTH:
            raise UserError(f"{self.where(self.get_mark())}: this value {TOO_DEEP}")
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        """Resolve only nulls and merge keys. Any other unquoted scalar gets the tag `?`."""
        tag = super().resolve(kind, value, implicit)
        unquoted = kind is yaml.ScalarNode and implicit[0]
        return "?" if unquoted and tag not in (_NULL, _MERGE) else tag

    def where(self, mark: Any) -> str:
        return f"{self.path}, line {mark.line + 1}"

    def refuse(self, node: yaml.Node, text: str) -> None:
        self.problems.append(f"{self.where(node.start_mark)}: {text}")

    def read_document(self) -> YamlDocument:
        values = {}
        self.get_event()  # the start of the stream
        roots = [root for root in iter(self.get_node, None) if root.tag != _NULL]
        if len(roots) > 1:
            self.refuse(roots[1], "a second YAML document starts. Remove the `---`.")
        elif roots and not isinstance(roots[0], yaml.MappingNode):
            self.refuse(roots[0], "expected `key: value` lines, such as `train:`.")
        elif roots:
            values = self.read(roots[0], (), ())
        if self.problems:
            raise UserError(*self.problems)
        return YamlDocument(values, self.lines, self.text)

    def read(self, node: yaml.Node, at: KeyPath, parents: tuple[yaml.Node, ...]) -> Any:
        self.count += 1
        if self.count > _MOST_VALUES:
            raise UserError(
                f"{self.path} holds more than {_MOST_VALUES:,} values once its aliases are written "
                "out, which is the limit. Nest fewer aliases."
            )
        if len(parents) > MOST_DEPTH:  # through aliases
            raise UserError(f"{self.where(node.start_mark)}: this value {TOO_DEEP}")
        if node in parents:
            return self.refuse(node, "this anchor contains itself. Write the value out.")
        if node.tag != "?" and (not node.tag.startswith(_TAG) or "python/" in node.tag):
            return self.refuse(node, f"the tag {node.tag} is not supported. Remove or quote it.")
        if isinstance(node, yaml.SequenceNode):
            inside = (*parents, node)
            return [self.read(item, (*at, str(i)), inside) for i, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            return self.read_mapping(node, at, (*parents, node))
        if node.tag == _NULL:
            return None
        return node.value if node.tag == _TAG + "str" else Unquoted(node.value)

    def read_mapping(
        self, node: yaml.MappingNode, at: KeyPath, parents: tuple[yaml.Node, ...]
    ) -> dict[str, Any]:
        inherited: dict[str, Any] = {}
        explicit: dict[str, Any] = {}
        seen: dict[str, int] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                self.refuse(key, "a key must be a word. Quote text that holds braces.")
            elif key.tag == _MERGE:
                sources = value.value if isinstance(value, yaml.SequenceNode) else [value]
                for source in sources:
                    if isinstance(source, yaml.MappingNode):
                        inherited = (self.read(source, at, parents) or {}) | inherited
                    else:
                        self.refuse(source, "`<<` takes a mapping, such as `<<: *base`.")
            elif key.value in seen:
                name = ".".join((*at, key.value))
                self.refuse(
                    key, f"{name} is given twice, first on line {seen[key.value]}. Keep one."
                )
            else:
                seen[key.value] = self.lines[(*at, key.value)] = key.start_mark.line + 1
                explicit[key.value] = self.read(value, (*at, key.value), parents)
        return inherited | explicit


def _describe(path: Path, text: str, error: yaml.YAMLError) -> str:
    if not isinstance(error, yaml.MarkedYAMLError) or error.problem_mark is None:
        line = text[: getattr(error, "position", 0)].count("\n") + 1
        return f"{path}, line {line}: broken YAML: a control character. Save it as plain UTF-8."
    line, problem = error.problem_mark.line + 1, str(error.problem)
    if error.context_mark is not None and error.context_mark.line + 1 != line:
        problem += f", {error.context} that starts on line {error.context_mark.line + 1}"
    fix = "Indent with spaces." if "'\\t'" in problem else "Check indentation, colons and quotes."
    return f"{path}, line {line}: broken YAML: {problem}. {pasting_fault(text) or fix}"
