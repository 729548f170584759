"""The search for settings, and the diagnosis of what limits a job."""
