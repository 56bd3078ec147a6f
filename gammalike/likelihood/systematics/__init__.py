"""Errors of the model, as linear terms with a Gaussian penalty that every evaluation of ln L maximises over.

The backgrounds are multiplied by 1 + δ(x, E), where δ is a smooth random field (`diffuse`) in a `basis` of cosines. A
bright source's image may change its width, shape and place (`images`). A `correction` holds both. Each mode is scaled
by its prior, so the penalty is always half the sum of squares. `marginal` finds the prior that the data prefer.
"""
