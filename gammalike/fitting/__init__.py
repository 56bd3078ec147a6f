"""Fits, TS maps and localisation."""
