"""The MLP neurons that compute the answer: which matter, what rules they follow, and what breaks without them."""
