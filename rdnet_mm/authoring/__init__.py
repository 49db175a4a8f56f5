"""Write configs: `new` for a user's data, and `swap` for a user's config."""
