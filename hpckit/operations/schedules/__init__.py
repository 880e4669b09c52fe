"""Runs a workflow at the times of a cron expression."""
