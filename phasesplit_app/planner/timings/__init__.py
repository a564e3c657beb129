"""The sources of step times: a profile of a real engine, a CSV, or an estimate from a config."""
