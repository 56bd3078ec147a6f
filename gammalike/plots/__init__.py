"""Drawing. Matplotlib loads when a plot is first made."""
