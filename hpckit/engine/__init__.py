"""Decides what a run needs, and does it.

observe     reads the records and asks the queue
state       derives the run's state from them, and `task` each task's
decide      turns that into actions; it is pure
execute     carries the actions out
advance     repeats those until nothing is left to do
prepare     works out what a workflow file would change in a run, and `revise` stores that
"""
