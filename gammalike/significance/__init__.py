"""P-values: by Wilks, by Chernoff or by simulation."""
