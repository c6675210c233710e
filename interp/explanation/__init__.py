"""`explain`: one prompt on one page. What is only read from the model is kept apart from what is tested on it."""
