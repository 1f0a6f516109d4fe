"""An application in one file. It is only another way to build an `Agent`."""
