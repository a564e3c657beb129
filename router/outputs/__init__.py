"""From generated tokens to a caller's output: detokenizing, tool-call parsing and metrics."""
