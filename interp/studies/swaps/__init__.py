"""Does the model use the carry, the borrow and the digits? One protocol tests all three."""
