"""The IR: buffers, views and the core operations that every target implements."""
