"""The exceptions that gammalike raises on purpose."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """A file, setting or argument cannot be used. The message names it and says why."""


def unknown(kind: str, name: object, known: Iterable[str]) -> InputError:
    """The error for a name that does not exist, with the nearest one that does."""
    by_folded = {option.casefold(): option for option in known}
    if not by_folded:
        return InputError(f"Unknown {kind} {name!r}: there are none.")
    nearest = get_close_matches(str(name).casefold(), by_folded, n=1, cutoff=0.5)
    if nearest:
        return InputError(f"Unknown {kind} {name!r}. Did you mean {by_folded[nearest[0]]!r}?")
    options = [repr(option) for option in by_folded.values()]
    listed = ", ".join(options[:12]) + (", ..." if len(options) > 12 else "")
    return InputError(f"Unknown {kind} {name!r}. Choose from {listed}.")


class PieceError(RuntimeError):
    """Some pieces of a long job failed. The message names them."""
