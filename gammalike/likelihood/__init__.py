"""Datasets, predicted counts and the Poisson likelihood."""
