//! Video frames and LeRobot batches in fixed memory.
