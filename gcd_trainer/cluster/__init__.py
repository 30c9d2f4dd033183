"""Clustering of fixed features: arrays in, arrays out. No torch and no files."""
