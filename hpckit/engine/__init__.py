"""Decides what a run needs, and does it.

observe     reads the records and asks the queue
state       derives each task's state from them
decide      turns that into actions; it is pure
execute     carries the actions out
advance     repeats those until nothing is left to do
prepare     works out what a workflow file would change in a run, and `revise` stores that
"""
