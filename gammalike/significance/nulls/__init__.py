"""Null simulations of the highest TS in a search.

The searched positions are cut into tiles. Round each, bins are merged into cells that grow with distance
(`cells`), so that the whole PSF and field cost a few thousand numbers. One matrix product then gives, for many
simulations at once, the likelihood ratio of a source of fixed flux at every position. Those ratios point to the few
positions whose exact TS is needed (`peak`), and are also the weights for importance sampling (`tile`, `sampling`).
"""
