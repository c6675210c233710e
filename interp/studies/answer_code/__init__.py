"""How does the model hold its answer, and does it use that code?"""
