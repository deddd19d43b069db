"""A classifier that gains classes, for use outside the benchmark. Only this package imports scikit-learn."""
