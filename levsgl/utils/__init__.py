"""General-purpose helpers, with no dependency on requests, models or engines."""
