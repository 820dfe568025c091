"""Where and how an evaluator runs: in this process, in workers that can be killed, or on Ray.

`pools.open_pool` chooses the place. Wherever it is, each case gets one assessment, and a hang or a crash fails only
the case that caused it. A worker asks its parent for the judges' cache, budget and redaction.
"""
