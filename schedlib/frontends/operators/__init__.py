"""What each operator means, written once for every front end.

Work dirs find a function by its structure. So where two front ends were both right but spelled a
meaning differently, both spellings stand here, side by side.
"""
