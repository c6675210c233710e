"""Users' files of problems, items and contexts.

A file is read if it has one meaning. Otherwise it is refused, with the line, the cause and the cure. It is Unicode
text that holds JSON, a table, or one entry a line. A column is read because the user names it, because it has a
documented name, or because no other column could hold the entries. Blank rows, `# comments` and a title above a header
are passed over, and only a column of ranks reorders rows. No row is ever dropped, added or moved on a guess.
"""
