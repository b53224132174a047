"""The notebook's side of a fleet: who has joined, what runs where, who waits for whom."""
