"""Runs one of diffusers' own pipelines, unchanged, with requests at different steps sharing its denoiser's passes.

Each image is one call of the pipeline, on a thread and a shallow copy of its own. Where it would run its denoiser, it
pauses. The engine merges the paused calls' arguments into one pass, and resumes each call with its rows.
"""
