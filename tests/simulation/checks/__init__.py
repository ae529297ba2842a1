"""The promises of docs/internals/guarantees.md, judged from outside.

The checks see what a caller is told, what crosses the network, what a server stores and which
faults were dealt. They read nothing that the package keeps for itself, not even its constants.
"""
