"""`gcd-review`: the page, and the local server that connects it to an `ActiveLearner`."""
