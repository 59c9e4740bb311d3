"""What is trained, and how: tasks, networks, activations, losses, protocols and status codes."""
