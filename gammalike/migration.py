"""Brings the record of a file in an earlier format up to the present one. Extensions are read where they are."""

from typing import Any

from astropy.io import fits

# Version 1 did not record which extension holds which attribute.
_EXTENSIONS = {
    "detectability": {"table": "DETECTION"},
    "extension": {"table": "EXTENSION", "profile": "PROFILE"},
    "fit": {"table": "SOURCES", "covariance": "COVARIANCE"},
    "flux_map": {"flux": "SKYMAP"},
    "goodness": {"residuals": "RESIDUALS", "table": "COUNT_SPECTRUM"},
    "light_curve": {"table": "LIGHTCURVE"},
    "localization": {"table": "SOURCES"},
    "photon_probabilities": {"table": "PHOTONS", "emitters": "EMITTERS"},
    "population study": {"table": "FLUX_BINS", "sources": "SOURCES", "skies": "SKIES"},
    "position_map": {"probability": "PROBABILITY", "level": "LEVEL"},
    "posterior": {"samples": "SAMPLES"},
    "search": {"table": "SOURCES"},
    "sed": {"table": "FLUXPOINTS", "band": "MODEL_BAND"},
    "sky search": {"table": "SOURCES", "spectra": "SPECTRA", "tiles": "TILES"},
    "tsmap": {"ts": "TS", "flux": "FLUX", "flux_error": "FLUX_ERROR", "index": "INDEX"},
    "upper_limit": {"table": "LIMIT", "profile": "PROFILE"},
}


def from_version_1(kind: str, old: dict[str, Any], hdus: fits.HDUList) -> Any:
    new: dict[str, Any] = old | {name: {"extension": one} for name, one in _EXTENSIONS.get(kind, {}).items()}
    match kind:
        case "model":
            return old["model"]
        case "map":
            return {"extension": "SKYMAP", "edges": "EBOUNDS"} if "EBOUNDS" in hdus else {"extension": "SKYMAP"}
        case "calibration":
            new["tail"] = {"extension": "CALIBRATION", "power": old["power"], "rate": old.get("rate", 0.5)}
        case "ensemble":
            new["estimates"], new["errors"], new["delta_ts"] = hdus["FITS"].data
        case "extension":
            new |= old["fit"]
        case "fit" if "parameters" in old:
            new |= {"model": old["parameters"], "table": {"extension": "PARAMETERS"}}
        case "goodness":
            new["spectrum_test"] = old["test"]
        case "light_curve":
            new["model"] = old["model"]["model"]
            new |= {name: old[name]["significance"] for name in ("variability", "flare")}
        case "localization":
            new["ellipse_68"], new["ellipse_95"] = old["ellipses"]
        case "plr":
            new |= {"log_ratios": hdus["PLR"].data["log_ratio"], "cumulative": hdus["PLR"].data["plr"]}
        case "profile":
            new["values"], new["delta_ts"] = hdus["PROFILE"].data
        case "search":
            for name, inner in {
                "ts_map": "tsmap",
                "calibration": "calibration",
                "statistic_map": "statistic_map",
            }.items():
                new[name] = old.get(name) and from_version_1(inner, old[name], hdus)
        case "sed" | "upper_limit":
            new["model"] = old["model"]["model"]
        case "sky search":
            new["ts_map"] = {"extension": "NONZERO_TS", "order": old["order"]}
            new["_noise"] = {"extension": "NOISE", "power": old["power"], "rate": 0.5}
            new |= {"counts": 0, "predicted": 1, "_candidates": old["candidates"], "_floor": old["floor"]}
        case "statistic_map":
            new["values"] = {"extension": "PLR_STRENGTH" if old["statistic"] == "plr" else "LOG_BAYES_FACTOR"}
        case "weights":
            new["data"] = old
    return new
