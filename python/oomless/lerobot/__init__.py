"""LeRobot's batches without worker processes, and `lerobot-train` on top of them."""
