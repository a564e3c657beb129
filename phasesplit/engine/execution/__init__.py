"""Runs a scheduled step on a device: model inputs, CUDA graphs, sampling and KV staging."""
