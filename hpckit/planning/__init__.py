"""From resources and a site to a job request, and from a workflow to a plan. Pure."""
