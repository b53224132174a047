"""torch.distributed behind one guard. Importing this package alone does not import torch."""
