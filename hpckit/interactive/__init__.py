"""What a notebook holds: handles on Dask clusters, and views of a network and of a store."""
