"""Gets one file over a connection that may break."""

import hashlib
import time
from http.client import HTTPException
from pathlib import Path

import requests

from gammalike.lat.resources import Resource

# In seconds: the waits before each new attempt while no byte arrives, and the longest silence.
PAUSES, _TIMEOUT = (1, 3, 10), 60
_PASSING = (408, 429, 500, 502, 503, 504)


class UnreachableError(OSError):
    """The server cannot be reached, so its other files need not be tried."""


def is_intact(path: Path, wanted: Resource) -> bool:
    if not path.is_file() or path.stat().st_size != wanted.size:
        return False
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() == wanted.sha256


def download(wanted: Resource, path: Path) -> None:
    """What has arrived is kept beside `path`, so that the next attempt or the next run goes on from there."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.part")
    inherited = partial.exists()
    _complete(wanted, partial)
    if is_intact(partial, wanted):
        partial.replace(path)
        return
    partial.unlink(missing_ok=True)
    if not inherited:
        raise OSError("what arrived does not have the right checksum, so it was not kept")
    download(wanted, path)


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _complete(wanted: Resource, partial: Path) -> None:
    pauses, most = iter(PAUSES), _size(partial)
    while _size(partial) < wanted.size:
        try:
            if _continue(wanted, partial):
                return
            problem = OSError("the connection closed early")
        except requests.RequestException as error:
            problem = _explained(error)
        if _size(partial) > most:
            pauses, most = iter(PAUSES), _size(partial)
        elif (pause := next(pauses, None)) is None:
            raise problem
        else:
            time.sleep(pause)


def _continue(wanted: Resource, partial: Path) -> bool:
    """Add what the server sends. Returns whether that was all that it has."""
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={_size(partial)}-"} if _size(partial) else {})
    with requests.get(wanted.url, headers=headers, stream=True, timeout=_TIMEOUT) as response:
        # The server's file ends before this part of ours.
        if response.status_code == 416:
            return True
        response.raise_for_status()
        # A server that cannot resume sends the whole file again.
        with partial.open("ab" if response.status_code == 206 else "wb") as file:
            for chunk in response.iter_content(1 << 16):
                file.write(chunk)
                if file.tell() > wanted.size:
                    return True
        return "Content-Length" in response.headers or "Transfer-Encoding" in response.headers


def _explained(error: requests.RequestException) -> OSError:
    """The error to report if it goes on. One that waiting cannot mend is raised."""
    cause: BaseException = error
    while deeper := cause.__cause__ or cause.__context__:
        cause = deeper
    if isinstance(error, requests.exceptions.InvalidProxyURL):
        raise UnreachableError(f"the proxy's address, from $https_proxy or $http_proxy, is not valid: {error}")
    if isinstance(error, ValueError):
        raise UnreachableError(f"its address, or that of the proxy, is not valid: {error}")
    if error.response is not None:
        answer = OSError(f"the server answered {error.response.status_code} {error.response.reason}")
        if error.response.status_code not in _PASSING:
            raise answer
        return answer
    if isinstance(error, requests.exceptions.ProxyError):
        return UnreachableError(f"the proxy, from $https_proxy or $http_proxy, failed: {cause}")
    # Only a connection that was made can be reset, fall silent or end early.
    broke = isinstance(cause, ConnectionResetError | TimeoutError | HTTPException)
    if isinstance(error, requests.ConnectTimeout) or (isinstance(error, requests.ConnectionError) and not broke):
        return UnreachableError(f"the server cannot be reached: {cause}")
    return OSError(f"the connection broke: {cause}")
