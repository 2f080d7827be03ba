"""Training together: finding peers, averaging gradients, and keeping every replica identical.

docs/protocol.md describes the whole. This package alone imports hivemind.
"""
