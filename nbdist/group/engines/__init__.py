"""What moves a collective's bytes: our own algorithms over the links, Gloo, or NCCL."""
