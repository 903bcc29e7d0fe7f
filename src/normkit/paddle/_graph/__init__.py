"""What `paddle.jit.to_static` and `paddle.jit.save` make of a call."""
