"""The HTTP server. Each protocol only translates to and from the tasks."""
