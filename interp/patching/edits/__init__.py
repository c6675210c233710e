"""The kinds of edit, the directions that they write along, and putting them in force."""
