"""Plain values and errors that every layer shares."""
