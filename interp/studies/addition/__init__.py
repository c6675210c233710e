"""What can be read from the states during addition? The studies of Yan."""
