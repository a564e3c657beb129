"""The HTTP front end: OpenAI's API, metrics and the live page."""
