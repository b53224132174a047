"""State in; text, HTML and widgets out. Nothing here imports torch or talks to a worker."""
