"""Each script compares hpckit with its peers, and ends with one JSON line of ratios."""
