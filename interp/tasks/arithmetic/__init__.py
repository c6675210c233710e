"""Arithmetic as a task: problems, their templates, data sets, counterfactuals and pairs."""
