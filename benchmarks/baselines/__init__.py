"""What phasesplit is compared with: other inference engines, and the CPU's own limits."""
