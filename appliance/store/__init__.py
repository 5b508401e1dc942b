"""The database, and the little state that every process shares."""
