"""Monitors and backfills: which targets are evaluated, when, at what cost, and what the results add up to."""
