"""The search of the whole sky.

Each overlapping tile is searched for candidates (`tile_search`). Their number sets the threshold, and each tile then
measures its own sources with those of its neighbours in the model (`survey`).
"""
