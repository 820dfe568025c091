"""Sends each result on over OTLP."""
