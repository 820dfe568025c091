"""The JSON API under /v1. No GET changes anything or calls a judge."""
