# Eighty months of the whole sky above 50 GeV.
data:
  evfile: events.fits.gz
  exposure: exposure.fits.gz
  psf: psf.fits.gz
selection:
  emin: 5e4
  emax: 2e6
binning:
  coordsys: GAL
model:
  galdiff: gll_iem_v07_coarse.fits
