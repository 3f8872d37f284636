"""The database of jobs and usage: SQLite or PostgreSQL. docs/jobs.md gives its format."""
