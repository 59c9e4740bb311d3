"""Where training ended: what is kept, how a file holds it, and how training goes on from it."""
