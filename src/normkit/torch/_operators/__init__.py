"""What PyTorch does for each operator: its errors, strides, autocast rule and native form."""
