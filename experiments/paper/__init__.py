"""The claims of Graldi et al. (2025), and the objections to them: see docs/paper.md."""
