"""Read-only questions about a function: what does it compute?"""
