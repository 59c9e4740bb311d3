"""The saddle point, its order parameters, and the kernels of sampled and of lazy networks.

Nothing here draws a random number: noise is an argument.
"""
