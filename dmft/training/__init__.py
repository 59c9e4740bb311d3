"""The training step, and the one driver that runs it under every solver."""
