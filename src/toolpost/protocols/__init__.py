"""The three wire protocols, with no I/O.

Each has `encode_request` and `decode_reply` for clients, and `decode_request` and `encode_reply`
for servers. The modules here hold what the three share.
"""
