"""Elastic state that needs no framework, and the protocol by which commits reach the launcher."""
