"""Where the windows lie. Pure functions of sizes and seeds, which never see the pooled values."""
