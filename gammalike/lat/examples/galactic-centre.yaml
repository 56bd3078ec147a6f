# Seven years of the inner Galaxy above 10 GeV, as ready products.
data:
  counts: counts.fits.gz
  exposure: exposure.fits.gz
  psf: psf.fits.gz
model:
  background: background.fits.gz
  # The disks of 3FHL. A search finds the point sources.
  sources:
    - &disk
      name: 3FHL J1745.8-3028e
      ra: 266.453
      dec: -30.475
      SpatialModel: RadialDisk
      Radius: 0.528
      SpectrumType: PowerLaw2
      LowerLimit: 1e4
      UpperLimit: 5e5
      Integral: 7e-10
    - {<<: *disk, name: 3FHL J1800.5-2343e, ra: 270.144, dec: -23.719, Radius: 0.638, Integral: 2e-9, Index: 2.3}
    - {<<: *disk, name: 3FHL J1804.7-2144e, ra: 271.191, dec: -21.735, Radius: 0.378, Integral: 1.5e-9}
