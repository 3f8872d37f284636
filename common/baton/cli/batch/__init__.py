"""`baton generate --prompts`: a file's lines become jobs, and a folder keeps what they gave."""
