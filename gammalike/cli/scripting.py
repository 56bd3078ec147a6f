"""Gives every command the option --json."""

import inspect
import io
import json
from collections.abc import Callable
from contextlib import redirect_stdout
from contextvars import ContextVar
from functools import wraps
from typing import Annotated, Any

import typer

_JSON = Annotated[bool, typer.Option("--json", help="Print the results as JSON, in place of tables.")]
_results: ContextVar[dict[str, Any] | None] = ContextVar("results", default=None)


def announce(name: str, result: Any) -> None:
    """Make something a part of the running command's JSON."""
    if (results := _results.get()) is not None:
        results[name] = result


def offer_json(app: typer.Typer) -> None:
    for command in app.registered_commands:
        assert command.callback
        command.callback = _with_json(command.callback)


def _with_json(command: Callable[..., None]) -> Callable[..., None]:
    @wraps(command)
    def run(*, as_json: bool, **options: Any) -> None:
        if not as_json:
            return command(**options)
        from gammalike.report.plain import plain

        token = _results.set(results := dict[str, Any]())
        try:
            with redirect_stdout(io.StringIO()):
                command(**options)
        finally:
            _results.reset(token)
        return typer.echo(json.dumps(plain(results), allow_nan=False))

    signature = inspect.signature(command)
    option = inspect.Parameter("as_json", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=_JSON)
    vars(run)["__signature__"] = signature.replace(parameters=[*signature.parameters.values(), option])
    run.__annotations__ = command.__annotations__ | {"as_json": _JSON}
    return run
