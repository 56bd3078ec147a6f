"""What users need after a search: limits, spectra, sizes, light curves and goodness of fit."""
