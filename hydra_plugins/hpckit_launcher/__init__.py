"""`hydra/launcher=hpckit`. Every Hydra program imports this, so hpckit itself is imported only by a launch."""
