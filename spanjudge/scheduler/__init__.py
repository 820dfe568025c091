"""Monitors and backfills: which targets are evaluated, when, and at what cost.

A target is what gets a result: a span, a document, a trace or a session. A unit is what is queued and loaded whole for
its targets. Live evaluation and backfills choose their units differently, and then share one `pipeline`. A job is
settled only once its results are in the inbox, and a target is not evaluated again while its inputs stay the same.
"""
