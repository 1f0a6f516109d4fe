"""What must hold across processes: a write happens once, and a cap is not passed."""
