"""Repairs torch's launcher and groups from outside, for programs that know nothing of nbdist.

Importing this package, or its `repairs`, imports no torch.
"""
