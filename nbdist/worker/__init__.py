"""The agent: dials the notebook, and starts, watches and ends this machine's ranks. No torch."""
