"""The iterative source finder."""
