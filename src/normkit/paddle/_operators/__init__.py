"""Holds each operator's errors, mixed-precision rule and native forms in Paddle."""
