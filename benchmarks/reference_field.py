"""The chance of a peak in the reference field, and whether its quoted errors match the scatter between seeds."""

import numpy as np
from fields import reference

import gammalike as gl

# From six million plain simulations by an independent code, with the PSF cut at 0.5°.
EXPECTED = {12: 0.7317, 16: 0.1610, 20: 0.02296, 25: 0.00186, 42: np.nan}
SEEDS = 30

if __name__ == "__main__":
    data, model = reference()
    print(f"| Method | TS | Expected | Mean of {SEEDS} seeds | Scatter / quoted error |\n|---|---|---|---|---|")
    for method, options in {"importance": {}, "plain": {"simulations": 2000}}.items():
        curves = [gl.calibrate(data, model, refit="none", method=method, seed=seed, **options) for seed in range(SEEDS)]
        for ts, expected in EXPECTED.items():
            results = [curve.p_value(ts) for curve in curves]
            if any("upper_limit" in result.flags for result in results) and np.isnan(expected):
                continue
            p, errors = np.array([[result.p, result.error] for result in results]).T
            if method == "plain":
                # Pool the runs, since (k + 1) / (N + 1) is on purpose too high for each by itself.
                p = (p * 2001 - 1) / 2000
            mean = f"{p.mean():.4g} ± {p.std(ddof=1) / np.sqrt(SEEDS):.1g}"
            honesty = p.std(ddof=1) / np.sqrt(np.mean(errors**2))
            print(
                f"| {method} | {ts} | {'' if np.isnan(expected) else expected} | {mean} | {honesty:.2f} |", flush=True
            )
