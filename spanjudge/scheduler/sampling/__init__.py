"""`oversample` and `adaptive`: probabilities for single targets, above the base rate of their range of spans.

Weights are right only if a probability owes nothing to whether its target was sampled. So every target that a monitor
covers is considered, in the sample or not, and no model predicts a target whose result it has seen.
"""
