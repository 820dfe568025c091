"""Groups traces by what they are about, and stores each one's topic as the label of an annotation.

`fitting` finds the topics in a sample and labels the rest, through `texts`, `clustering` and `naming`. `summary` gives
their sizes, trends and scores, and `forget` is their part in erasure and retention. Any writer loads that module, so
this one imports nothing.
"""
