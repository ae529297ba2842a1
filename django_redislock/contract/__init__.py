"""What the core, the backends and their readers exchange."""
