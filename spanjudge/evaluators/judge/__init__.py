"""The client for OpenAI-compatible judges. It gives a valid answer or an `EvaluationError`, and never a guess.

`client` answers from the cache if it can. Below it, `negotiation` finds the form of request that the server takes,
`endpoint` meters and retries that request under the `limiter`, and `transport` sends it.
"""
