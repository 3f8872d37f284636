"""Tiny random checkpoints of diffusers' image pipelines, requests for them, and the pictures that diffusers draws."""

from .checkpoints import ZOO, controlnet_folder, save
from .entry import Case, Entry
from .reference import Reference
from .requests import picture, requests_for

__all__ = ["ZOO", "Case", "Entry", "Reference", "controlnet_folder", "picture", "requests_for", "save"]
