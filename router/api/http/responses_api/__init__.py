"""OpenAI's Responses API. A request is converted to a chat request, and shares its path."""
