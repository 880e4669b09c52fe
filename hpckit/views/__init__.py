"""What only presents: plans and runs as text, JSON and HTML. Nothing here decides or writes."""
