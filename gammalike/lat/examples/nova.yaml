# Three days round the outburst of V1674 Herculis, from raw photon and spacecraft files.
data:
  evfile: photons.fits
  scfile: spacecraft.fits
selection:
  target: NHer2021
  emin: 100
  emax: 1e5
  tmin: 645196187
  tmax: 645448376
  zmax: 90
  filter: DATA_QUAL>0 && LAT_CONFIG==1
model:
  # The coarse model will do for so short an exposure. Leave this out for the full one.
  galdiff: gll_iem_v07_coarse.fits
  catalogs: 4FGL-DR3
  src_roiwidth: 15
  sources:
    - {name: NHer2021, ra: 284.25, dec: 16.8833, Prefactor: 1e-11, free: Prefactor}
components:
  - selection: {evtype: 4}
  - selection: {evtype: 8}
  - selection: {evtype: 16}
  - selection: {evtype: 32}
