"""`baton generate --prompts`: each line of a file becomes a job, and the results go to a folder."""
