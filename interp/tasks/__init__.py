"""What is asked of a model: problems, prompts, data sets, pairs and users' files. No torch here."""
