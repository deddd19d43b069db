"""Readers for the data sets that are known by name."""
