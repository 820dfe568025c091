"""What a server sends out: alerts on a monitor's scores and health, and results forwarded over OTLP.

An alert sends one message when it fires and one when it clears. Messages and results are delivered in order, and may
come twice after a crash. An alert's message holds no prompt, reply or explanation.
"""
