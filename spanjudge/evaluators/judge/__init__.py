"""The client for OpenAI-compatible judges: its limiter, its reading of replies and errors, and its hooks."""

from spanjudge.evaluators.judge.client import LLM, Judge, OpenAIModel

__all__ = ["LLM", "Judge", "OpenAIModel"]
