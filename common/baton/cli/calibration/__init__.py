"""Fitting step caches and solvers to a model. It runs as a client of a gateway, so it works wherever serving does."""
