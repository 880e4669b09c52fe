"""The handles that programs and commands use: `Plan` and `Run`, with the functions that give them."""
