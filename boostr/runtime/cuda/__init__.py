"""Records a decode step as a CUDA graph."""
