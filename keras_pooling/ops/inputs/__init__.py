"""What the ops share in reading their inputs: axes, masks, seeds and Dask arrays."""
