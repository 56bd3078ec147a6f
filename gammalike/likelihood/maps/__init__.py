"""The likelihood of a test source at many positions at once.

With r = test source / null model in each bin, each position maximises Σ n·ln(1 + a·r) − a·T over
the amplitude a. Bins near the position enter exactly (`sweep`, `amplitude`). The rest enter through
Σ n·r, Σ n·r² and Σ n·r³, which are smooth on the sky (`farfield`). Each position estimates the error
that this causes, and is done again with more bins exact if it is too large (`scanner`).
"""
