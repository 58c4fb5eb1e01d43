"""Accounts for every key of another tool's file: each is translated, dropped or refused."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from pydantic import TypeAdapter, ValidationError

from isotrain import UserError
from isotrain_plugins.importer.table import Rule, Table

Values = dict[str, Any]  # by dotted key

IDLE = "they have no effect in this job"
_TRUTH = {"yes": True, "on": True, "no": False, "off": False}  # as YAML 1.1 reads them


@dataclass
class Report:
    notes: list[str] = field(default_factory=list)  # where the job will differ
    dropped: dict[str, list[str]] = field(default_factory=dict)  # by reason
    refusals: list[str] = field(default_factory=list)


class Keys:
    """The keys of a file, or of one of its data sets. A key without a value counts as absent."""

    def __init__(self, values: Values, table: Table, report: Report, prefix: str = "") -> None:
        self.table, self.report, self._prefix = table, report, prefix
        flat: Values = {}
        for key, value in values.items():
            if key in table.sections and isinstance(value, dict):
                flat |= {f"{key}.{name}": inner for name, inner in value.items()}
            else:
                flat[key] = value
        self._given = {
            key: _TRUTH.get(value.lower(), value) if isinstance(value, str) else value
            for key, value in flat.items()
            if value not in (None, "", [], {})
        }
        self._values = table.defaults | self._given
        self._unhandled = dict.fromkeys(self._given)

    def __contains__(self, key: str) -> bool:
        return key in self._given

    def take(self, key: str, kind: Any, default: Any = None) -> Any:
        """Return the key's validated value, and mark the key as handled."""
        self._unhandled.pop(key, None)
        if key not in self._values:
            return default
        try:
            return TypeAdapter(kind).validate_python(self._values[key])
        except ValidationError as error:
            raise UserError(f"{self._prefix}{key}: {error.errors()[0]['msg']}.") from None

    def take_list(self, key: str) -> list[str]:
        """A list, which may be written with commas."""
        value = self.take(key, str | list[str], [])
        return [item.strip() for item in value.split(",")] if isinstance(value, str) else value

    def note(self, key: str, text: str) -> None:
        self.report.notes.append(f"{self._prefix}{key}: {text}")

    def drop(self, key: str, reason: str) -> None:
        self._unhandled.pop(key, None)
        if key in self:
            self.report.dropped.setdefault(reason, []).append(f"{self._prefix}{key}")

    def refuse(self, key: str, text: str) -> None:
        self._unhandled.pop(key, None)
        self.report.refusals.append(f"{self._prefix}{key}: {text}")

    def translate(self, ours: Values) -> None:
        """Apply the table's rules."""
        for key, rule in self.table.keys.items():
            if key not in self._values:
                continue
            rule = Rule(to=rule) if isinstance(rule, str) else rule
            wanted, _, pattern = (rule.needs or "").partition("=")
            if wanted and not (wanted in ours and _fits(ours[wanted], pattern or "*")):
                self.drop(key, IDLE)
            else:
                self._apply(key, rule, ours)

    def _apply(self, key: str, rule: Rule, ours: Values) -> None:
        value = self.take_list(key) if rule.listed else self.take(key, Any)
        if rule.note:
            self.note(key, rule.note)
        items = value if isinstance(value, list) and rule.choices else [value]
        for item in items:
            chosen = next((c for words, c in rule.choices.items() if _fits(item, words)), None)
            if chosen is None and rule.to:
                ours[rule.to] = value
            elif chosen is None and rule.choices:
                known = ", ".join(word for words in rule.choices for word in words.split("|"))
                self.refuse(key, f"Isotrain has no equal of {item!s:.80}. It takes {known}.")
            for name, given in (chosen or {}).items():
                if name in ("note", "refuse"):
                    getattr(self, name)(key, given.replace("VALUE", f"{item!s:.80}"))
                else:
                    ours[name] = given

    def finish(self) -> None:
        """Drop or refuse the keys that nothing has taken."""
        refused: dict[str, list[str]] = {}
        for key in list(self._unhandled):
            if reason := _listed_under(key, self.table.dropped):
                self.drop(key, reason)
            elif (reason := _listed_under(key, self.table.refused)) and not self._given[key]:
                self.drop(key, IDLE)
            else:
                reason = reason or "Isotrain does not know what this does. Check it, or remove it."
                refused.setdefault(reason, []).append(f"{self._prefix}{key}")
        self.report.refusals += [f"{', '.join(keys)}: {why}" for why, keys in refused.items()]


def _fits(value: Any, patterns: str) -> bool:
    return _any_fits(str(value).lower(), patterns.lower().split("|"))


def _any_fits(word: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(word, pattern) for pattern in patterns)


def _listed_under(key: str, lists: dict[str, list[str]]) -> str | None:
    return next((reason for reason, patterns in lists.items() if _any_fits(key, patterns)), None)
