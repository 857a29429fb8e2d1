"""Any model of mlx-lm."""
