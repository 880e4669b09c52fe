"""The values that every other layer shares: workflow, resources, site, units and errors."""

VERSION = "0.1.0"
