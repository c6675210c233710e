"""Do numbers lie on a line, on circles or on a helix, and does the model use that shape?"""
