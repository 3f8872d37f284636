"""Logs, metrics, traces and loading progress."""
