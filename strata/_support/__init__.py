"""What every layer needs, and all that touches the operating system: files, locks and child processes."""
