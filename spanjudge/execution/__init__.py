"""Where and how an evaluator runs: in this process, in workers that can be killed, or on Ray."""
