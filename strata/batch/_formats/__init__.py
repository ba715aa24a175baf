"""From a file's bytes to documents. This code runs in the extraction's child process, within its limits."""
