"""Parameters, spectra, shapes, sources and the model that holds them."""
