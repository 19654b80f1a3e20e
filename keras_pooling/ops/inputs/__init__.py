"""Input handling that the ops share: axes, masks, seeds and Dask arrays."""
