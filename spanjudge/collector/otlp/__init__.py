"""Decodes OTLP requests, from protobuf and from JSON, into one form."""
