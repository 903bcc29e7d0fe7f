"""NORMKIT_BACKEND, read once at import."""

import os

_CHOICES = ("framework", "triton")

BACKEND = os.environ.get("NORMKIT_BACKEND") or None
if BACKEND not in (None, *_CHOICES):
    raise ValueError(f"NORMKIT_BACKEND is {BACKEND!r}, expected one of {_CHOICES} or nothing")
if BACKEND == "triton" and os.environ.get("TRITON_INTERPRET") != "1":
    raise ValueError("NORMKIT_BACKEND is 'triton', expected TRITON_INTERPRET=1 beside it")
