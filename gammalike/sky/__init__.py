"""Pixel grids, the energy axis and maps."""
