"""Arithmetic as a task: problems, their templates, data sets and pairs."""
