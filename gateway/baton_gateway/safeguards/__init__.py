"""Filters for prompts, input images and results, and the mark that says that a file was generated."""
