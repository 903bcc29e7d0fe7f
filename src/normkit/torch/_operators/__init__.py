"""Holds each operator's errors, strides, autocast rule and native form in PyTorch."""
