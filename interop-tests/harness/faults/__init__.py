"""A cluster under load, in namespaces of its own, on which seeded faults are inflicted.

`python -m harness.faults FOLDER SEED FAULTS` is one run, and must be started through `network.APART`.
"""
