"""Puts calls into the programs of `paddle.jit.to_static` and `paddle.jit.save`."""
