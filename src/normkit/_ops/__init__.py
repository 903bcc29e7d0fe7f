"""What every framework and device shares: each operator's check, plan and formula."""
