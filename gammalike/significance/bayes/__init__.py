"""Posteriors, evidence and the PLR.

One source against its absence (`tested`) is integrated on the compiled kernels. Any other model becomes a `density`,
which is integrated by `quadrature` or sampled by the `samplers`.
"""
