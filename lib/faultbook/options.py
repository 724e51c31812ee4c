"""A probe's parameters, declared once for the command line, Python, the environment and the sliders."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from msgspec import Struct

from faultbook.errors import FaultbookError
from faultbook.units import parse_size, size_text

Values = dict[str, Any]
_FLAGS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


class Option(Struct, frozen=True):
    name: str
    kind: Literal["count", "size", "seconds", "text", "path", "flag"]
    default: Any
    help: str
    low: float = 0
    high: float = math.inf
    choices: tuple[str, ...] = ()
    fact: str = ""  # the key of Diagnosis.facts that a notebook takes its value from
    slider: tuple[Any, ...] = ()  # stops to offer in a notebook; the probe's `reconsider` applies them
    env: str = ""  # the notebook's variable, where it is not FAULTBOOK_<NAME>
    replaces: str = ""  # another way to say the same thing, whose saved value gives way when this one is given

    @property
    def variable(self) -> str:
        return self.env or f"FAULTBOOK_{self.name.upper()}"

    def spelt(self, value: Any) -> str:
        return size_text(value) if self.kind == "size" else str(value)

    def parse(self, value: object, label: str = "") -> Any:
        """Turn what a user gave into the option's type, or say what is wrong with it."""
        label, text = label or self.name, str(value).strip()
        if self.kind == "flag":
            if text.lower() not in _FLAGS:
                raise FaultbookError(f"{label} must be yes or no, not {value!r}")
            return _FLAGS[text.lower()]
        if self.kind in ("text", "path"):
            number_as_text = self.kind == "text" and bool(self.slider) and type(value) in (int, float)
            if not (number_as_text or isinstance(value, str | os.PathLike)) or not text or "\0" in text:
                raise FaultbookError(f"{label} must be a {self.kind} that is not empty, not {value!r}")
            if self.choices and text.lower() not in self.choices:
                raise FaultbookError(f"{label} must be one of {', '.join(self.choices)}, not {value!r}")
            return text.lower() if self.choices else str(value)
        try:
            number = parse_size(text, label) if self.kind == "size" else (int if self.kind == "count" else float)(text)
        except ValueError:
            wanted = "a whole number" if self.kind == "count" else "a number of seconds"
            raise FaultbookError(f"{label} must be {wanted}, not {value!r}") from None
        if not (self.low <= number <= self.high and number < 1e21):
            allowed = f"at least {self.low:,}" if math.isinf(self.high) else f"from {self.low:,} to {self.high:,}"
            raise FaultbookError(f"{label} must be {allowed}, not {value!r}")
        return number


def resolve(options: Sequence[Option], given: Mapping[str, object]) -> Values:
    """Every option's value. `None` stands for not given."""
    names = [option.name for option in options]
    for name in given:
        if name not in names:
            raise FaultbookError(f"there is no option {name!r}: choose from {', '.join(names)}")
    return {o.name: o.default if given.get(o.name) is None else o.parse(given[o.name]) for o in options}
