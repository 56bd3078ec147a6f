"""Refuses a binning that this machine has no room for, before any work is done."""

import os
import resource
from collections.abc import Iterable
from pathlib import Path

from gammalike.errors import InputError

# The peak of loading a field, as measured on WCS and HEALPix maps of a million pixels.
_BYTES_PER_PIXEL, _BYTES_PER_BIN = 3300, 80
# Where a container or a batch job finds its limit.
_GROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def available_bytes() -> float:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), resource.getrlimit(resource.RLIMIT_AS)[0]]
    texts = [path.read_text().strip() for path in map(Path, _GROUP_LIMITS) if path.is_file()]
    limits += [int(text) for text in texts if text.isdigit()]
    return min(limit for limit in limits if limit > 0)


def require_memory(cubes: Iterable[tuple[float, int]]) -> None:
    """`cubes` are the pixels and the energy bins on each grid."""
    needed = sum(pixels * (_BYTES_PER_PIXEL + bins * _BYTES_PER_BIN) for pixels, bins in cubes)
    if needed > (available := available_bytes()):
        raise InputError(
            f"This binning needs about {needed / 1e9:,.1f} GB of memory, and there are {available / 1e9:.1f} GB. "
            "Use larger pixels, a smaller map or fewer energy bins."
        )
