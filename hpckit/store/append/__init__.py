"""Stores that grow: what a store lacks of a source, and adding that in place."""
