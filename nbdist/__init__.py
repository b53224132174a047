"""Run notebook cells on any machines, joined in one torch.distributed group."""
