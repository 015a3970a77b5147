"""Records a decode step as a list of native calls."""
