"""The row expressions that choose good times, such as `DATA_QUAL>0 && ABS(ROCK_ANGLE)<52`, in CFITSIO's syntax."""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from gammalike.errors import InputError, unknown
from gammalike.lat.places import Places
from gammalike.lat.times import Intervals
from gammalike.sky.directions import separation, to_vector
from gammalike.sky.values import Array
from gammalike.storage import open_fits

LONGEST, DEEPEST = 100_000, 100
_TOKEN = re.compile(
    r"\s*('[^']*'|\"[^\"]*\"|"
    r"\.[a-z]{2,3}\.|(?:\d+(?:\.(?![a-z]{2,3}\.)\d*)?|\.\d+)(?:[ed][-+]?\d+)?|#?[a-z_]\w*|&&|\|\||\*\*|[=!<>]=|=[<>]|\S)",
    re.IGNORECASE | re.ASCII,
)
# A file's name, and the extension that may follow it as [GTI], [2] or +2.
_TABLE = re.compile(r"(.*?)(?:\[(\w+)\]|\+(\d+))?", re.DOTALL)
_SPELLINGS = {".AND.": "&&", ".OR.": "||", ".NOT.": "!", ".EQ.": "==", ".NE.": "!=", ".LT.": "<", ".LE.": "<="}
_SPELLINGS |= {".GT.": ">", ".GE.": ">=", "=": "==", "=<": "<=", "=>": ">=", "^": "**"}
# With how tightly each binds.
_OPERATORS: dict[str, tuple[int, Callable]] = {
    "||": (1, np.logical_or),
    "&&": (2, np.logical_and),
    "==": (3, np.equal),
    "!=": (3, np.not_equal),
    "<": (4, np.less),
    "<=": (4, np.less_equal),
    ">": (4, np.greater),
    ">=": (4, np.greater_equal),
    "+": (5, np.add),
    "-": (5, np.subtract),
    "*": (6, np.multiply),
    "/": (6, np.divide),
    "%": (6, np.fmod),
    "**": (8, np.power),
}
_PREFIXES: dict[str, tuple[int, Callable]] = {"!": (7, np.logical_not), "-": (7, np.negative), "+": (7, np.positive)}
_CONSTANTS = {"T": 1.0, "F": 0.0, "#PI": math.pi, "#E": math.e, "#DEG": math.pi / 180}


def _angsep(*angles: Any) -> Array:
    ra, dec, other_ra, other_dec = np.broadcast_arrays(*angles)
    return separation(to_vector(ra, dec), to_vector(other_ra, other_dec))


_FUNCTIONS: dict[str, tuple[int, Callable]] = {
    name.upper(): (1, getattr(np, name))
    for name in (
        "abs",
        "sqrt",
        "exp",
        "log",
        "log10",
        "sin",
        "cos",
        "tan",
        "arcsin",
        "arccos",
        "arctan",
        "floor",
        "ceil",
    )
} | {"MIN": (2, np.minimum), "MAX": (2, np.maximum), "ARCTAN2": (2, np.arctan2), "ANGSEP": (4, _angsep)}


class Filter:
    """It is parsed into steps for a stack: a number, a column's name, or a function with its number of arguments."""

    def __init__(self, text: str, places: Places | None = None) -> None:
        if len(text) > LONGEST:
            raise InputError(f"The filter is over {LONGEST:,} characters long.")
        self.text = text.strip()
        self.files: list[Path] = []
        self._places = places or Places((Path(),))
        self._steps: list[Any] = []
        tokens = (token if token[0] in "'\"" else token.upper() for token in _TOKEN.findall(self.text))
        self._tokens = ["", *reversed([_SPELLINGS.get(token, token) for token in tokens])]
        self._expression(0, 0)
        self._expect("")
        self.columns = list(dict.fromkeys(step for step in self._steps if isinstance(step, str)))

    def __repr__(self) -> str:
        return f"Filter({self.text!r})"

    def _unexpected(self, token: str, wanted: str) -> InputError:
        return InputError(
            f"The filter {self.text!r:.200} has {repr(token) if token else 'ended'} where {wanted} should be."
        )

    def _expect(self, wanted: str) -> None:
        if (token := self._tokens.pop()) != wanted:
            raise self._unexpected(token, repr(wanted) if wanted else "an operator or its end")

    def _expression(self, binding: int, depth: int) -> None:
        if depth > DEEPEST:
            raise InputError(f"The filter is nested more than {DEEPEST} deep.")
        self._operand(depth)
        while _OPERATORS.get(self._tokens[-1], (0,))[0] > binding:
            strength, function = _OPERATORS[self._tokens.pop()]
            self._expression(strength - (function is np.power), depth + 1)
            self._steps.append((2, function))

    def _operand(self, depth: int) -> None:
        token = self._tokens.pop()
        if token == "(":
            self._expression(0, depth + 1)
            self._expect(")")
        elif token in _PREFIXES:
            self._expression(_PREFIXES[token][0], depth + 1)
            self._steps.append((1, _PREFIXES[token][1]))
        elif token in _CONSTANTS or re.match(r"\.?[0-9]", token):
            self._steps.append(_CONSTANTS[token] if token in _CONSTANTS else float(token.replace("D", "E")))
        elif not re.match(r"[A-Z_]", token):
            raise self._unexpected(token, "a number, a column or a function")
        elif self._tokens[-1] != "(":
            self._steps.append(token)
        elif token == "GTIFILTER":
            self._good_times(depth)
        elif token in _FUNCTIONS:
            for argument in range(_FUNCTIONS[token][0]):
                self._expect("," if argument else "(")
                self._expression(0, depth + 1)
            self._expect(")")
            self._steps.append(_FUNCTIONS[token])
        else:
            raise unknown("function in the filter", token, [*_FUNCTIONS, "GTIFILTER"])

    def _text(self, after: str) -> str:
        self._expect(after)
        if len(token := self._tokens.pop()) < 2 or token[0] not in "'\"":
            raise self._unexpected(token, "a name in quotes, as in gtifilter('times.fits', START),")
        return token[1:-1]

    def _good_times(self, depth: int) -> None:
        """gtifilter(file, time), which may go on with the names of the file's two columns."""
        file, extension, number = _TABLE.fullmatch(self._text("(")).groups()  # type: ignore[union-attr]
        if self._tokens[-1] != ",":
            raise InputError("A spacecraft file has no TIME, so gtifilter needs one: gtifilter('times.fits', START).")
        self._tokens.pop()
        self._expression(0, depth + 1)
        columns = [self._text(","), self._text(",")] if self._tokens[-1] == "," else ["START", "STOP"]
        self._expect(")")
        self.files.append(self._places.find(file))
        with open_fits(self.files[-1], "a table of good times for gtifilter", streaming=True) as hdus:
            which = extension or number or next((hdu.name for hdu in hdus if "GTI" in hdu.name), "GTI")
            table = hdus[int(which) if which.isdigit() else which].data
            self._steps.append((1, Intervals.of(*(table[name.strip("*")] for name in columns)).holds))

    def __call__(self, column: Callable[[str], Array]) -> Array:
        """Whether each row passes. One whose result is not a number does not."""
        stack: list[Any] = []
        with np.errstate(all="ignore"):
            for step in self._steps:
                if isinstance(step, tuple):
                    arguments = stack[-step[0] :]
                    missing = np.isnan(sum(arguments)) & (step[1] is not np.logical_or)
                    stack[-step[0] :] = [np.where(missing, np.nan, step[1](*map(np.nan_to_num, arguments)))]
                else:
                    stack.append(column(step) if isinstance(step, str) else step)
                    if np.ndim(stack[-1]) > 1:
                        raise InputError(f"the filter uses {step}, which has several values in each row.")
        return np.asarray(np.nan_to_num(stack[0]) != 0)
