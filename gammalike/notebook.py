"""How results look in Jupyter."""

import base64
import io
from collections.abc import Callable, Sequence
from html import escape
from typing import Any, ClassVar

_MOST_ROWS = 50


def png_bytes(plot: Callable[[Any], Any], dpi: int = 120) -> bytes:
    """What a `plot` method draws, without pyplot."""
    from matplotlib.figure import Figure

    plot(figure := Figure())
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=dpi, pil_kwargs={"compress_level": 3})
    return buffer.getvalue()


def png_address(plot: Callable[[Any], Any]) -> str:
    return "data:image/png;base64," + base64.b64encode(png_bytes(plot, 100)).decode()


class Displayed:
    """Shows its summary, with lines that do not wrap."""

    pictured: ClassVar = False
    """Whether its `plot` says more than its summary, and is shown too."""
    shown_columns: ClassVar[Sequence[str]] = ()
    """If any, its `status`, these columns of its `table` and its `flags` stand in for the summary."""

    def _repr_html_(self: Any) -> str:
        parts = [_preformatted(repr(self))]
        if self.shown_columns and set(self.shown_columns) <= set(self.table.colnames):
            rows = self.table[list(self.shown_columns)][:_MOST_ROWS].pformat(html=True, max_lines=-1, max_width=-1)
            notes = [f"The table has {len(self.table)} rows."] * (len(self.table) > _MOST_ROWS)
            notes += [f"Flag: {flag}" for flag in self.flags]
            parts = [f"<p><b>{escape(self.status)}</b></p>", *rows * bool(len(self.table)), *map(_preformatted, notes)]
        if self.pictured:
            parts.append(f'<img alt="Its plot" style="max-width:100%" src="{png_address(self.plot)}">')
        return "\n".join(parts)


def _preformatted(text: str) -> str:
    return f'<pre style="white-space:pre;overflow-x:auto">{escape(text)}</pre>'
