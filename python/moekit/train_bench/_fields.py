"""A YAML file's settings by dotted key, with a record of which were read."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import yaml

MAX_BYTES = 64 << 10
MAX_DEPTH = 32
# Each alias can multiply the work of those before it.
MAX_ALIASES = 32
MAX_NODES = 10_000
MAX_INTEGER = 2**31 - 1


class Fields:
    """Whatever it refuses, the message names the file and the key. A null counts as absent."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._values: dict[str, Any] = {}
        self._read: set[str] = set()
        self._add("", _load(path), 0)

    def has_section(self, name: str) -> bool:
        if self._values.get(name) is not None:
            self.refuse(name, "a section")
        return any(key.startswith(f"{name}.") for key in self._values)

    def peek(self, key: str) -> Any:
        """The value, which does not yet count as read."""
        return self._values.get(key)

    def integer(self, key: str, absent: int | None = None, lowest: int = 1) -> int:
        value = self._take(key, absent)
        if type(value) is not int or not lowest <= value <= MAX_INTEGER:
            self.refuse(key, f"an integer from {lowest} to {MAX_INTEGER}")
        return value

    def number(self, key: str, absent: float | None = None) -> float:
        return self._as_number(key, self._take(key, absent))

    def pair(self, key: str, absent: tuple[float, float]) -> tuple[float, float]:
        value = self._take(key, list(absent))
        if not isinstance(value, list) or len(value) != 2:
            self.refuse(key, "a list of two numbers")
        return self._as_number(key, value[0]), self._as_number(key, value[1])

    def flag(self, key: str, absent: bool) -> bool:
        value = self._take(key, absent)
        if not isinstance(value, bool):
            self.refuse(key, "true or false")
        return value

    def text(self, key: str, absent: str | None = None, choices: Sequence[str] = ()) -> str:
        value = self._take(key, absent)
        if not isinstance(value, str) or (choices and value not in choices):
            self.refuse(key, " or ".join(choices) or "text")
        return value

    def texts(self, key: str) -> tuple[str, ...]:
        value = self._take(key, [])
        items = value if isinstance(value, list) else [value]
        if not all(isinstance(item, str) for item in items):
            self.refuse(key, "a list of names")
        return tuple(items)

    def unread(self) -> list[str]:
        return [key for key in self._values if key not in self._read]

    def refuse(self, key: str, rule: str) -> NoReturn:
        value = self._values.get(key)
        if value is None and not any(other.startswith(f"{key}.") for other in self._values):
            raise ValueError(f"{self._path}: '{key}' is missing")
        got = "a section" if value is None else "a list" if isinstance(value, list) else repr(value)[:60]
        raise ValueError(f"{self._path}: '{key}' must be {rule}, got {got}")

    def _take(self, key: str, absent: Any) -> Any:
        self._read.add(key)
        if any(other.startswith(f"{key}.") for other in self._values):
            self.refuse(key, "a value")
        value = self._values.get(key)
        return absent if value is None else value

    def _as_number(self, key: str, value: Any) -> float:
        try:
            # YAML 1.1 takes 1e-8 for text.
            number = float(value) if type(value) in (int, float, str) else math.nan
        except (ValueError, OverflowError):
            number = math.nan
        if not 0 <= number < math.inf:
            self.refuse(key, "a number that is not negative")
        return number

    def _add(self, prefix: str, section: dict[Any, Any], depth: int) -> None:
        if depth > MAX_DEPTH or len(self._values) > MAX_NODES:
            raise ValueError(f"{self._path}: its aliases pass {MAX_DEPTH} levels or {MAX_NODES} keys")
        for name, value in section.items():
            key = f"{prefix}{name}"
            if isinstance(value, dict) and value:
                self._add(f"{key}.", value, depth + 1)
            elif key in self._values:
                raise ValueError(f"{self._path}: '{key}' is given twice")
            else:
                self._values[key] = None if value == {} else value


def _load(path: Path) -> dict[Any, Any]:
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise ValueError(f"{path}: is larger than the limit for a recipe, {MAX_BYTES} bytes")
    try:
        _check_events(yaml.parse(content, yaml.SafeLoader))
        document = yaml.safe_load(content)
    except (yaml.YAMLError, ValueError) as error:
        cause = " ".join(str(error).replace('in "<byte string>", ', "").split())
        raise ValueError(f"{path}: is not valid YAML: {cause}") from None
    if not isinstance(document, dict):
        raise ValueError(f"{path}: must hold a YAML mapping of settings")
    return document


@dataclass
class _Collection:
    """One that has not ended yet."""

    anchor: str | None
    nodes_before: int
    # None for a list.
    keys: set[str] | None
    items: int = 0

    def add(self, event: yaml.NodeEvent) -> None:
        if self.keys is not None and self.items % 2 == 0 and isinstance(event, yaml.ScalarEvent):
            if event.value in self.keys:
                line = event.start_mark.line + 1 if event.start_mark else "?"
                raise ValueError(f"line {line} repeats the key '{event.value}'")
            self.keys.add(event.value)
        self.items += 1


def _check_events(events: Iterator[yaml.Event]) -> None:
    """PyYAML has no limits of its own, and lets the last of two equal keys win."""
    collections: list[_Collection] = []
    nodes_of_anchor: dict[str | None, int] = {}
    aliases = nodes = 0
    for event in events:
        if isinstance(event, yaml.NodeEvent):
            if collections:
                collections[-1].add(event)
            if isinstance(event, yaml.CollectionStartEvent):
                is_mapping = isinstance(event, yaml.MappingStartEvent)
                collections.append(_Collection(event.anchor, nodes, set() if is_mapping else None))
            aliases += isinstance(event, yaml.AliasEvent)
            nodes += nodes_of_anchor.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        elif isinstance(event, yaml.CollectionEndEvent):
            ended = collections.pop()
            nodes_of_anchor[ended.anchor] = nodes - ended.nodes_before
        if len(collections) > MAX_DEPTH or aliases > MAX_ALIASES:
            raise ValueError(f"it has more than {MAX_DEPTH} levels or {MAX_ALIASES} aliases")
        if nodes > MAX_NODES:
            raise ValueError(f"it has more than {MAX_NODES} keys and values, with its aliases written out")
