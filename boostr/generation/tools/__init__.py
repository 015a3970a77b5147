"""Tool calls: learning a model's syntax from its template, reading calls, and forcing them."""
