"""What lives inside a rank's process: a real ipykernel, and its place in the group."""
