"""Measures an evaluator against labelled examples. `sets/` has those that come with spanjudge."""
