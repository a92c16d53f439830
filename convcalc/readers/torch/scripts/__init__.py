"""A file as people have it: Python runs it, and is stopped where it first calls its model.

`source` reads the text, `running` runs and stops it, `allowances` makes up for what this machine
lacks, and `files` keeps it from changing the user's files. `choosing` finds the model of a script
that never calls one, and `doubts` whether code that did not run may have changed it.
"""
