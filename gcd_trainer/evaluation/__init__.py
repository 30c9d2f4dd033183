"""The paper's protocol: benchmarks, splits, scoring and analyses."""
