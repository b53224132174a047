"""Messages, pairing, the encrypted link, and values and files as bytes. Imports no torch."""
