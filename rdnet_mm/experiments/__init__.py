"""Profile a model, and collect what the papers' analyses need."""
