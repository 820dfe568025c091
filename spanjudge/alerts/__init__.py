"""Alerts on a monitor's scores and health."""
