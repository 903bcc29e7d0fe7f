"""NORMKIT_BACKEND, read once at import."""

import os

_CHOICES = ("framework",)

BACKEND = os.environ.get("NORMKIT_BACKEND") or None
if BACKEND not in (None, *_CHOICES):
    raise ValueError(f"NORMKIT_BACKEND is {BACKEND!r}, expected one of {_CHOICES} or nothing")
