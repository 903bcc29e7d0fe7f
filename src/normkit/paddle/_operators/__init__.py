"""What Paddle does for each operator: its errors, mixed-precision rule and native form."""
