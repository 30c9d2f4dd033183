"""The mathematics of spectral filtering (eq. 6-9): arrays in, arrays out."""
