"""Real networks, trained by autodiff."""
