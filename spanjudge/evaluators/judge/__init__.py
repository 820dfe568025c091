"""The client for OpenAI-compatible judges: its limiter, its reading of replies and errors, and its hooks."""
