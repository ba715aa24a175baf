"""Open a model and take one token of a short chat: first_token.py MODEL THREADS.

Prints the system-wide clock after the import and after the token. It runs as a fresh process and imports
nothing else, so that its parent can time all that a user waits for.
"""

import sys
import time

import strata

if __name__ == "__main__":
    imported = time.perf_counter()
    with strata.Model(sys.argv[1], device="cpu", threads=int(sys.argv[2])) as model:
        model.chat("Why is the sky blue?", max_tokens=1)
        print(imported, time.perf_counter())
