"""Did it get worse, at which commit, and why?"""
