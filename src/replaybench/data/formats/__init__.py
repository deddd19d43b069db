"""File formats, each read without trusting its content."""
