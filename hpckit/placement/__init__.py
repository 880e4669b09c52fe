"""Topology, node choice, rank order, and GPU and CPU maps. Pure."""
