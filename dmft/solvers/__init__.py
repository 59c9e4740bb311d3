"""`solve`, the check of what each solver supports, and a folder for each solver."""
