"""Finds the file behind each of Hydra's config paths, and rewrites its defaults list for Hydra.

A recipe may lie anywhere and needs no header, so Hydra knows it by a made-up name at the root.
"""

import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from isotrain.compose.library import SUFFIXES, Library
from isotrain.config.convert import with_current_paths
from isotrain.config.former_keys import without_former_keys
from isotrain.config.schema import GROUPS, Config
from isotrain.config.suggest import one_of
from isotrain.config.validate import is_section, show, types_of
from isotrain.config.yaml_file import YamlDocument, read_yaml
from isotrain.support.errors import UserError

ROOT = "<recipe-0>"
OPEN = "<open>"  # stands for `???`, at which Hydra would stop before finding other mistakes
_HEADER = re.compile(r"^#\s*@package\s+(?!_group_\s)(\S+)", re.MULTILINE)


@dataclass
class ConfigNode:
    file: Path | None = None
    package: str | None = None  # as a `# @package` header gives it
    defaults: list[Any] = field(default_factory=list)
    hydra: list[str] = field(default_factory=list)  # its choices of Hydra's own groups


class Files:
    """A mistake goes to `messages`, and the file or entry then counts as empty."""

    def __init__(self, library: Library, recipe: Path | None, messages: list[str]) -> None:
        self.library, self.messages = library, messages
        # A recipe's made-up name maps to the files that lead to it, with its own file last.
        self.chains: dict[str, tuple[Path, ...]] = {ROOT: (recipe,) if recipe else ()}
        self.chosen_at: dict[str, tuple[Path | None, str]] = {}  # the file, and "FILE, line N"
        self.nodes: dict[str, ConfigNode | None] = {}
        self.documents: dict[Path, YamlDocument] = {}

    def read(self, file: Path) -> YamlDocument:
        if file not in self.documents:
            try:
                document = read_yaml(file)
                values = without_former_keys(document.values)  # It may be a stored run's.
                values = with_current_paths(values, file.parent)
                self.documents[file] = YamlDocument(values, document.lines, document.text)
            except UserError as error:
                self.messages += error.messages
                self.documents[file] = YamlDocument({}, {}, "")
        return self.documents[file]

    def load(self, path: str) -> ConfigNode | None:
        if path not in self.nodes:
            self.nodes[path] = node = self._find(path)
            if node and node.file:
                self._fill(node, node.file, path)
        return self.nodes[path]

    def refuse_missing(self, path: str) -> None:
        group, _, choice = path.rpartition("/")
        if choices := self.library.choices(group):
            text = f"{group}={choice} is unknown. Use {one_of(choices)}."
            text += " To sweep choices, add -m." if "," in choice else ""
        else:
            text = f"{group or path} is not a config group. Use {one_of(self.library.groups())}."
        _, where = self.chosen_at.get(path, (None, ""))
        self.messages.append(f"{where}: {text}" if where else text)
        self.nodes[path] = ConfigNode()

    def with_file_names(self, text: str) -> str:
        for name, chain in self.chains.items():
            text = text.replace(name, str(chain[-1]) if chain else "the command line")
        return text

    def _find(self, path: str) -> ConfigNode | None:
        group, _, choice = path.partition("/")
        if path in self.chains or path.endswith(OPEN):
            chain = self.chains.get(path)
            return ConfigNode(chain[-1] if chain else None)
        if file := self.library.find_user_file(path):
            return ConfigNode(file)
        if choice in self.library.installed.get(group, ()):
            package = group if group in types_of(Config) else "_global_"
            return ConfigNode(self.library.installed[group][choice], package)
        return None

    def _fill(self, node: ConfigNode, file: Path, path: str) -> None:
        document = self.read(file)
        if header := _HEADER.search(document.text):
            node.package = header[1]
        entries = document.values.get("defaults") or []
        if not isinstance(entries, list):
            entries = [entries]
        for entry in entries:
            where = f"{file}, line {document.lines.get(('defaults',), 1)}"
            try:
                node.defaults += self._rewrite_entry(entry, node, file, path, where)
            except UserError as error:
                self.messages += [f"{where}: {message}" for message in error.messages]
        if "_self_" not in node.defaults:
            node.defaults.append("_self_")

    def _rewrite_entry(
        self, entry: Any, node: ConfigNode, file: Path, path: str, where: str
    ) -> Iterator[Any]:
        if isinstance(entry, str):
            as_it_is = entry == "_self_" or "${" in entry
            yield str(entry) if as_it_is else self._rewrite_parent(str(entry), file, path)
            return
        if not isinstance(entry, dict) or any(isinstance(v, dict) for v in entry.values()):
            raise UserError(f"{show(entry)} cannot be a default. Use `- NAME` or `- GROUP: NAME`.")
        for key, value in entry.items():
            choice = value
            if isinstance(value, list):
                choice = list(map(show, value))
            elif value:
                choice = str(value)
            written = key.removeprefix("override ").strip()
            group = posixpath.join(posixpath.dirname(path), written.split(" ")[-1]).lstrip("/")
            group = group.partition("@")[0]
            is_user_group = bool(self.library.user_choices(group))
            if not is_user_group and not group.startswith("hydra/"):
                group = written.lstrip("/")
            self.chosen_at.setdefault(f"{group}/{choice}", (file, where))
            is_name = isinstance(choice, str) and choice != "???" and "${" not in choice
            if group.startswith("hydra/"):
                if choice:
                    node.hydra.append(f"{group}={show(choice)}")
            elif is_name and not is_user_group and group == "recipe":
                yield self._rewrite_parent(str(choice), file, path)
            elif is_name and not is_user_group and group in self.library.installed:
                yield f"/{group}/{choice}"  # added to earlier choices, as on the command line
            else:
                yield {key: OPEN if choice == "???" else choice}

    def _rewrite_parent(self, entry: str, child: Path, path: str) -> str:
        """Rewrite an entry that names a file. A recipe goes to the root; Hydra places the rest."""
        name, package = entry, ""
        is_file = any((child.parent / f"{entry}{end}").is_file() for end in ("", *SUFFIXES))
        if not is_file and (match := re.fullmatch(r"(.+)(@[\w.]+)", entry)):
            name, package = match.groups()
        sibling_path = posixpath.join(posixpath.dirname(path), name).lstrip("/")
        in_tree = self.library.find_user_file(sibling_path)
        in_group = path not in self.chains and self.library.find_user_file(path) is not None
        if in_tree and in_group and in_tree != child:
            return entry
        file = self.library.find_recipe(name, child, otherwise=in_tree)
        chain = (*self.chains.get(path, (child,)), file)
        if any(file.samefile(other) for other in chain[:-1]):
            circle = " -> ".join(map(str, chain))
            raise UserError(f"These recipes extend each other in a circle: {circle}. Break it.")
        if _is_recipe(self.read(file)):
            package = package or "@_global_"
        elif in_tree and file.samefile(in_tree):
            return entry
        alias = f"<recipe-{len(self.chains)}>"
        self.chains[alias] = chain
        return f"/{alias}{package}"


def _is_recipe(document: YamlDocument) -> bool:
    """Whether its keys start at the root: `train: {steps: 1}` does, and `train: a.txt` not."""
    if header := _HEADER.search(document.text):
        return header[1] == "_global_"
    kinds = types_of(Config) | {"hydra": dict}
    values = {key: value for key, value in document.values.items() if key != "defaults"}
    return not values or any(
        isinstance(value, dict | None) or key in GROUPS or not is_section(kinds.get(key))
        for key, value in values.items()
        if key.partition(".")[0] in kinds
    )
