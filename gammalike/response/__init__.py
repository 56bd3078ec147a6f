"""The PSF and the exposure, for any instrument."""
