"""Functions that convert or average whole models.

They have no code for each kind of pooling: a layer's twin is made by running the layer's own `call`
on symbolic tensors.
"""
