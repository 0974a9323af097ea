"""Elastic state, and the protocol by which its commits reach the launcher. It needs no framework.

hvdrun and its agents import `protocol` and `memory`, which therefore use only the standard library.
"""
