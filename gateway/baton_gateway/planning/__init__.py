"""Checks a request, and turns it into work for each stage."""
