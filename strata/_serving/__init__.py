"""The wire protocols over a `Model`, for HTTP and for the official clients in this process.

`dispatch` gives a request to its endpoint's `Exchange`, which translates it into a `Query`. Each reply passes
through a `Choice`, which decides what a client may see of its tool calls, and back to the `Exchange`.
"""

MAX_REQUESTS = 512  # by default; each holds a socket, and a process may usually open 1,024 files
