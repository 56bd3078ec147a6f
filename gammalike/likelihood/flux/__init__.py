"""Integrals of the likelihood over a test source's flux, from which the evidence and the PLR are made.

At one position and spectrum, ln L is a concave function of the flux (`curve`). It is computed at a few knots and
interpolated between them (`integral`). Maps, null simulations and single sources (`patch`) all use that.
"""
