"""Checks of a machine and of the ways between machines. Each gives a finding and its fix."""
