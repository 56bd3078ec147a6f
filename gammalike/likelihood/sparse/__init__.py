"""The whole sky as a list of photons.

Fine pixels exist only where a photon fell, so the cost follows the photons and not the area. Coarse cells carry what
varies slowly: the exposure, and the outline of a region. All pixels are nested HEALPix in Galactic coordinates.
"""
