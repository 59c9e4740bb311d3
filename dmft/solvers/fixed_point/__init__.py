"""The limit, solved by iterating the saddle point."""
