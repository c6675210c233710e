"""Reading users' files of problems, items and contexts."""
