"""fermipy, imported without side effects on other tests."""

import warnings
from unittest import mock

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    # It asks git for its version, and leaves the pipes open.
    with mock.patch("subprocess.Popen", side_effect=OSError):
        import fermipy
    from fermipy import catalog, defaults, roi_model

__all__ = ["catalog", "defaults", "fermipy", "roi_model"]
