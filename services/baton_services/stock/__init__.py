"""Runs diffusers' own pipelines unchanged, and takes over only their calls to their networks.

Each image is one call of a pipeline, on a thread and a shallow copy of its own. Wherever it would run a network, it
pauses, and the engine thread runs that network for it. So the engine can merge the paused calls of a denoiser into one
pass. The encoder stage runs the same call as far as its encoders go and records their results, which the DiT stage
replays. Nothing here knows a family's name or a transport.
"""
