"""Capacity planning: the real router and schedulers, on a simulated clock."""
