"""Speculative decoding: guesses a sequence's next tokens, so that one step can yield several."""
