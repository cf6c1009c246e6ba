"""Drives the real `lazaret` binary from outside, sharing no code with it."""
