"""The egress proxy: a process that checks names, adds headers and speaks SOCKS5 for sandboxes.

The node imports only `process`, `protocol` and `authority`. The rest runs in the proxy.
"""
