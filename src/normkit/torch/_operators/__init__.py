"""What PyTorch does for each operator: its errors, strides, autocast rule and stock form."""
