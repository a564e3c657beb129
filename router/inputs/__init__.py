"""From a caller's input to a validated request: chat templates, tokenizing, images and grammars."""
