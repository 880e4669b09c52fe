"""What hpckit asks of the operating system, each in one place."""
