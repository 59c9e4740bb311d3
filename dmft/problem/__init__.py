"""What is trained, and how: tasks, losses, protocols and status codes."""
