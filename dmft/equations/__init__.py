"""The saddle point, a neuron's dynamics, the couplings between layers, and lazy kernels.

Nothing here draws a random number: noise is an argument.
"""
