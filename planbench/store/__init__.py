"""What planbench keeps on disk: the cache, completions, results and baselines."""
