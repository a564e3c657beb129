"""The `phasesplit` command and what it assembles."""
