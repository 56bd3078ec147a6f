"""The LAT's own files."""
