"""What `BudgetSampler` and the Lhotse sampler share."""
