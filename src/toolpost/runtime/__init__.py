"""The I/O around the machine. It gathers facts, asks the machine, and does as it is told.

`agent` is the public face, `engine` is the one way in behind it, and `driver` is the loop.
"""
