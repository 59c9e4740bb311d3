"""What a network is: a forward function over a few operations, and the ready-made ones."""
