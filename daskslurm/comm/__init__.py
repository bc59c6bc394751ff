"""These backends add our handshake to Dask's TCP and UCX connections."""
